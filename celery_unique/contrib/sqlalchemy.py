"""Call a task after a SQLAlchemy session's outermost commit, and never after a rollback."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ParamSpec

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

if TYPE_CHECKING:
    from celery import Task
    from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session
    from sqlalchemy.orm import scoped_session

    AnySession = Session | scoped_session[Any] | AsyncSession | async_scoped_session[Any]

P = ParamSpec("P")


def delay_on_commit(
    session: AnySession, task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs
) -> None:
    """Call `task.delay` once the session commits."""
    _calls_of(session).add(partial(task.delay, *args, **kwargs))


def apply_async_on_commit(
    session: AnySession, task: Task[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Call `task.apply_async` once the session commits."""
    _calls_of(session).add(partial(task.apply_async, *args, **kwargs))


class _Calls:
    """One session's calls, by the transaction or savepoint that they stand or fall with."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._calls: dict[SessionTransaction, list[Callable[[], Any]]] = {}
        self._committed: SessionTransaction | None = None
        event.listen(session, "after_commit", self._after_commit)
        event.listen(session, "after_transaction_end", self._after_end)

    def add(self, call: Callable[[], Any]) -> None:
        # Like `session.add`, this begins a transaction, so that a rollback has one to end.
        self._calls.setdefault(self._innermost() or self._session.begin(), []).append(call)

    def _innermost(self) -> SessionTransaction | None:
        return self._session.get_nested_transaction() or self._session.get_transaction()

    def _after_commit(self, _: Session) -> None:
        # Too early to send: an eager task could not use the session yet.
        self._committed = self._innermost()

    def _after_end(self, _: Session, transaction: SessionTransaction) -> None:
        calls = self._calls.pop(transaction, [])
        if transaction is self._committed:
            self._committed = None
            for call in calls:
                if transaction.nested:
                    self.add(call)
                else:
                    call()


def _calls_of(given: Any) -> _Calls:
    session = given() if hasattr(given, "registry") else given  # A scoped session.
    session = getattr(session, "sync_session", session)
    if not isinstance(session, Session):
        raise TypeError(f"Give a SQLAlchemy session and then the task, not {type(given).__name__}.")
    if _Calls not in session.info:
        session.info[_Calls] = _Calls(session)
    calls: _Calls = session.info[_Calls]
    return calls
