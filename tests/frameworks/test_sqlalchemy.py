"""Calls made on a SQLAlchemy session go out after its outermost commit, or not at all."""

import asyncio

import pytest
from sqlalchemy import create_engine, event, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    scoped_session,
    sessionmaker,
)

from celery_unique import DuplicateTaskError, UniqueTask
from celery_unique.contrib.sqlalchemy import apply_async_on_commit, delay_on_commit


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def session(engine):
    with Session(engine) as session:
        yield session


@pytest.fixture
def sync(app, unique_tasks):
    @app.task(base=UniqueTask)
    def sync(item, session=None):
        pass

    return sync


def test_a_commit_sends_each_call_once_under_the_rules(session, sync, unique_tasks):
    delay_on_commit(session, sync, 1, session="a keyword of the task's own")
    apply_async_on_commit(session, sync, [2], countdown=60)
    delay_on_commit(session, sync, 2)
    assert (unique_tasks.sent, sync.get_lock(2)) == ([], None)

    session.commit()
    session.commit()

    assert unique_tasks.sent == [sync.s(1, session="a keyword of the task's own"), sync.s(2)]
    assert unique_tasks.skipped == [sync.s(2)]
    assert sync.get_lock(2).state == "scheduled"


@pytest.mark.parametrize("ending", ["rollback", "close"])
def test_a_transaction_that_does_not_commit_leaves_no_trace(session, sync, unique_tasks, ending):
    delay_on_commit(session, sync, 1)
    with session.begin_nested():
        delay_on_commit(session, sync, 2)
    getattr(session, ending)()
    session.commit()

    assert (unique_tasks.sent, sync.get_lock(1), sync.get_lock(2)) == ([], None, None)


def test_a_commit_that_fails_sends_nothing(session, sync, unique_tasks):
    session.add(Product(name=None))
    delay_on_commit(session, sync, 1)
    with pytest.raises(IntegrityError):
        session.commit()
    session.rollback()
    session.commit()

    assert unique_tasks.sent == []


def test_a_savepoint_takes_only_its_own_calls_with_it(session, sync, unique_tasks):
    delay_on_commit(session, sync, 1)
    undone = session.begin_nested()
    with session.begin_nested():
        delay_on_commit(session, sync, 2)
    undone.rollback()
    with session.begin_nested():
        delay_on_commit(session, sync, 3)
    session.begin_nested()  # Still open at the commit.
    delay_on_commit(session, sync, 4)
    assert unique_tasks.sent == []

    session.commit()

    assert unique_tasks.sent == [sync.s(1), sync.s(3), sync.s(4)]


def test_a_call_can_be_made_during_a_flush(session, sync, unique_tasks):
    @event.listens_for(session, "pending_to_persistent")
    def on_insert(session, product):
        delay_on_commit(session, sync, product.id)

    with session.begin():
        session.add(Product(id=7, name="lamp"))

    assert unique_tasks.sent == [sync.s(7)]


def test_an_eager_task_sees_the_commit_and_can_use_the_session(app, session):
    app.conf.update(task_always_eager=True, task_eager_propagates=True, broker_url="memory://")
    counts = []

    @app.task(base=UniqueTask)
    def count():
        counts.append(session.scalar(select(func.count(Product.id))))

    session.add(Product(name="lamp"))
    delay_on_commit(session, count)
    session.commit()

    assert counts == [1]


def test_a_call_that_raises_leaves_the_commit_standing(session, sync, unique_tasks):
    sync.delay(1)
    with pytest.raises(DuplicateTaskError), session.begin():
        session.add(Product(name="lamp"))
        apply_async_on_commit(session, sync, [1], duplicates="raise")

    assert session.scalar(select(Product.name)) == "lamp"
    delay_on_commit(session, sync, 2)
    session.commit()
    assert unique_tasks.sent == [sync.s(1), sync.s(2)]


def test_scoped_and_async_sessions_work_and_stay_apart(engine, sync, unique_tasks):
    scoped, asynchronous = scoped_session(sessionmaker(engine)), AsyncSession()
    delay_on_commit(scoped, sync, 1)
    delay_on_commit(asynchronous, sync, 2)

    scoped.commit()
    assert unique_tasks.sent == [sync.s(1)]
    asyncio.run(asynchronous.commit())
    assert unique_tasks.sent == [sync.s(1), sync.s(2)]


def test_anything_but_a_session_is_refused(engine, sync):
    with pytest.raises(TypeError, match="session and then the task, not sessionmaker"):
        delay_on_commit(sessionmaker(engine), sync, 1)
