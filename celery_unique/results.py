"""The results that callers get, and the final states that we write for calls that will not run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from celery import states
from celery.app.task import Context
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError
from celery.exceptions import TimeoutError as CeleryTimeoutError
from celery.result import AsyncResult

from celery_unique import internals, rules
from celery_unique.errors import ResultUnavailableError
from celery_unique.guard import Guard
from celery_unique.log import logger, printable
from celery_unique.record import IGNORED, TURN, Call

R_co = TypeVar("R_co", covariant=True)

if TYPE_CHECKING:
    _Result = AsyncResult
else:

    class _Result(AsyncResult):
        __class_getitem__ = classmethod(GenericAlias)


ANY_ATTEMPT = 2**31
SAVING_TIME = 5  # Seconds allowed between the end of a run and the storing of its result.

# On `rpc://` a reply is delivered once, so duplicates read it from the publisher's own result.
_published: WeakValueDictionary[str, UniqueResult[Any]] = WeakValueDictionary()


class UniqueResult(_Result[R_co]):
    #: Whether an earlier call held the key. If so, this is that call's result.
    duplicate = False

    _hold: tuple[Guard, str, Call] | None = None

    @property
    def supports_native_join(self) -> bool:
        # The native join of a `ResultSet` assumes that no two results share an id.
        return self._hold is None and self.backend.supports_native_join

    def get(self, *args: Any, **kwargs: Any) -> R_co:
        if self._hold and not self._hold[0].replies_to_caller:
            first = internals.first_waiter(self)
            if first is not self and not self.ignored:
                value: R_co = first.get(*args, **kwargs)
                return value
        return super().get(*args, **kwargs)

    wait = get

    def forget(self) -> None:
        """Forget the result, unless it is a duplicate's: the first caller may be waiting for it."""
        if not self.duplicate:
            super().forget()

    def revoke(self, *args: Any, **kwargs: Any) -> None:
        """Revoke the call and, unless it has started, free its key at once."""
        if self._hold:
            guard, key, call = self._hold
            gone = call._replace(attempt=ANY_ATTEMPT)
            verdict = guard.withdraw(key, gone, forbid=True)
            if verdict is None or verdict.action is rules.Action.DONE:
                settle(guard, call, "revoked", announce=True)
        super().revoke(*args, **kwargs)

    def __del__(self) -> None:
        # Celery's would unsubscribe from the id, which the holder's own result may be using.
        if not self.duplicate:
            super().__del__()


class _RpcDuplicate(UniqueResult[R_co]):
    original: UniqueResult[Any] | None = None

    def get(self, *args: Any, **kwargs: Any) -> Any:
        if self.ignored:
            return None
        if self.original is None or self.original.backend is not self.backend:
            raise ResultUnavailableError(
                f"This call was a duplicate of {self.id}, and rpc:// gives a result only to its "
                "first caller; check `result.duplicate` first, or use a shared result backend."
            )
        return self.original.get(*args, **kwargs)

    wait = get


class _CooldownDuplicate(UniqueResult[R_co]):
    def get(self, timeout: float | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self.ignored and (timeout is None or timeout > SAVING_TIME):
            # The run is over, so its result is stored, about to be, or gone.
            with suppress(CeleryTimeoutError):
                super().get(SAVING_TIME, propagate=False, disable_sync_subtasks=False)
            if self.state == states.PENDING:
                raise ResultUnavailableError(
                    f"This call was skipped in the cooldown of {self.id}, whose result has expired "
                    "or been forgotten; keep results for as long as unique_cooldown."
                )
        return super().get(timeout, *args, **kwargs)

    wait = get


def sent(guard: Guard, key: str, call: Call, result: Any) -> UniqueResult[Any]:
    """The result of a call that was published."""
    own: UniqueResult[Any] = result
    own.duplicate = False  # A mixin ahead of us may have built a result of its own class.
    if not call.flags & TURN:
        own._hold = guard, key, call
        if call.reply_to:
            _published[call.id] = own
    return own


def shared(guard: Guard, key: str, holder: Call, ended: bool = False) -> UniqueResult[Any]:
    """The holder's result, for a call that gave way to it."""
    result: UniqueResult[Any]
    if guard.replies_to_caller:
        result = _RpcDuplicate(holder.id, backend=guard.task.backend, app=guard.app)
        result.original = _published.get(holder.id)
    elif ended:
        result = _CooldownDuplicate(holder.id, backend=guard.task.backend, app=guard.app)
    else:
        result = guard.task.AsyncResult(holder.id)
    result.duplicate = True
    result.ignored = bool(holder.flags & IGNORED)
    result._hold = guard, key, holder
    return result


def state_of(guard: Guard, call: Call) -> str | None:
    """The state in the result backend, where any process can read it."""
    if not guard.has_results or guard.replies_to_caller:
        return None
    state: str = guard.task.backend.get_state(call.id)
    return state


def reopen(guard: Guard, call: Call) -> None:
    """An id that is used again may still show that we skipped it, or failed to publish it."""
    with best_effort(f"reset the result of {call.id}"):
        if not call.flags & IGNORED and state_of(guard, call) in states.PROPAGATE_STATES:
            guard.task.backend.forget(call.id)


def settle(
    guard: Guard, call: Call, why: str | BaseException, announce: bool = False, producer: Any = None
) -> None:
    """End a result as REVOKED, or as FAILURE with an exception, unless it is already final.

    `announce` sends the event too, for a call whose message no worker will report. `producer`
    is the caller's own, where it has one.
    """
    task = guard.task
    with best_effort(f"store the result of {call.id}"):
        if guard.has_results and (not call.flags & IGNORED or task.store_errors_even_if_ignored):
            if state_of(guard, call) in states.READY_STATES:
                return
            request = Context(id=call.id, task=call.task or task.name, reply_to=call.reply_to)  # type: ignore[call-arg,unused-ignore]
            if producer and guard.replies_to_caller:
                revoked = isinstance(why, str)
                state = states.REVOKED if revoked else states.FAILURE
                error = TaskRevokedError(why) if revoked else why
                internals.reply(task.backend, producer, request, state, error)
            elif isinstance(why, str):
                task.backend.mark_as_revoked(call.id, why, request=request)
            else:
                task.backend.mark_as_failure(call.id, why, request=request)
    if announce and task.send_events:
        event, fields = REVOKED_EVENT
        if not isinstance(why, str):
            event, fields = "task-failed", {"exception": repr(why), "traceback": None}
        with (
            best_effort(f"send {event}"),
            guard.app.producer_or_acquire(producer) as sender,
            guard.app.events.Dispatcher(sender.connection, channel=sender.channel) as dispatcher,
        ):
            dispatcher.send(event, uuid=call.id, name=call.task or task.name, **fields)


REVOKED_EVENT: tuple[str, dict[str, Any]] = (
    "task-revoked",
    {"terminated": False, "signum": None, "expired": False},
)


@contextmanager
def best_effort(what: str) -> Iterator[None]:
    """For work on another call's behalf, which must not fail the call at hand."""
    try:
        yield
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        logger.warning("Could not %s: %s", printable(what), type(error).__name__)
