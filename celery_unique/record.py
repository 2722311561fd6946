"""The record kept for each key, the ticket that a message carries, and their JSON forms.

Times are whole microseconds since the epoch, and 0 means "none".
"""

from __future__ import annotations

import json
from operator import itemgetter
from typing import Any, Final, NamedTuple

from celery_unique.errors import NewerFormatError

FORMAT: Final = 1
HEADER: Final = "unique_ticket"
SECOND: Final = 1_000_000

# The bits of `Call.flags`.
COPIES: Final = 1  # More than one message may carry this call.
TURN: Final = 2  # It is never skipped or replaced; it takes its turn.
IGNORED: Final = 4  # Its result is not stored.
NAMED: Final = 8  # Its caller chose the task id, and may use it again.
UNSEEN: Final = 16  # It was published without the store's answer.
FOREIGN: Final = 32  # It came without a ticket and has yet to be admitted.
ROUTED: Final = 64  # It went by an exchange or a routing key, so its queue may be any.


class Call(NamedTuple):
    """One call of a task. Retries share the id, and copies the token too."""

    id: str
    token: str
    stamp: int  # When it was made; debounced calls are ordered by it.
    due: int
    wake: int  # When its message reaches a worker's pool.
    flags: int = 0
    label: str = ""  # The readable id, where the user chose one.
    deadline: int = 0  # From `max_wait`.
    fingerprint: str = ""  # Equal for debounced calls that one message can serve.
    expires: int = 0
    until: int = 0  # From `unique_for`, or the end of a cooldown.
    attempt: int = 0
    queue: str = ""  # Only where the call named one.
    task: str = ""  # Only where the key does not spell it.
    reply_to: str = ""  # Only where results go to one client.
    looked: int = 0  # When a caller last looked for its message.
    resent: int = 0

    @property
    def rank(self) -> tuple[int, str]:
        return self.stamp, self.token

    def flagged(self, flags: int) -> Call:
        return self if self.flags & flags == flags else self._replace(flags=self.flags | flags)


class Run(NamedTuple):
    """One delivery of a call that has started."""

    id: str
    call: Call
    worker: str
    redelivers: bool  # The broker sends it again if the worker dies.
    started: int = 0
    lease: int = 0
    noticed: int = 0  # When somebody first saw that the lease had lapsed.
    closing: bool = False  # It skips no caller now, but keeps its slot.


class Ended(NamedTuple):
    """What is left of an attempt, so that its copies do not run."""

    token: str
    attempt: int
    ranked: bool  # Debounced: the floor stops its copies once a newer call has risen above it.


class Record(NamedTuple):
    waiting: Call | None = None
    running: tuple[Run, ...] = ()
    owed: Call | None = None  # The oldest debounced call that is past its deadline.
    cooling: Call | None = None
    ended: tuple[Ended, ...] = ()
    floor: tuple[int, str] | None = None  # Debounced calls ranked below this do not run.
    remember: int = 0  # How long `ended` and `floor` matter.
    next_turn: int = 0
    mean_run: int = 0

    @property
    def calls(self) -> list[Call]:
        """Every call that is pending or running, the newest pending one first."""
        return [call for call in (self.waiting, self.owed, *(r.call for r in self.running)) if call]


EMPTY: Final = Record()


class Ticket(NamedTuple):
    key: str
    call: Call


def encode(record: Record) -> bytes:
    waiting, running, owed, cooling, ended, floor, remember, next_turn, mean_run = record
    data: dict[str, Any] = {"v": FORMAT}
    if waiting:
        data["w"] = _pack_call(waiting)
    if running:
        data["r"] = [(run.id, _pack_call(run.call), *run[2:]) for run in running]
    if owed:
        data["o"] = _pack_call(owed)
    if cooling:
        data["c"] = _pack_call(cooling)
    if ended:
        data["e"] = ended
    if floor:
        data["f"] = floor
    if remember or next_turn or mean_run:
        data["t"] = (remember, next_turn, mean_run)
    return _dumps(data).encode()


def decode(raw: bytes) -> Record:
    """Raise `ValueError` if `raw` is no record, and `NewerFormatError` if a later release's."""
    try:
        data = _decoder.raw_decode(raw.decode())[0]
        _check_format(data["v"])
        waiting = _unpack_call(data["w"]) if "w" in data else None
        if waiting and len(data) == 2:
            return Record(waiting)
        return Record(
            waiting,
            tuple(_unpack_run(*run) for run in data.get("r", ())),
            _unpack_call(data["o"]) if "o" in data else None,
            _unpack_call(data["c"]) if "c" in data else None,
            tuple(Ended(*_typed(ended, (str, int, bool))) for ended in data.get("e", ())),
            _typed(data["f"], (int, str)) if "f" in data else None,
            *_typed(data.get("t", (0, 0, 0)), (int, int, int)),
        )
    except _MALFORMED as error:
        raise ValueError("not a lock record") from error


def encode_ticket(key: str, call: Call) -> str:
    # Text passes unchanged through every broker and serializer.
    return _dumps((FORMAT, key, _pack_call(call)))


def decode_ticket(header: Any) -> Ticket:
    """Raise as `decode` does."""
    try:
        if len(header) > _MAX_TICKET:
            raise ValueError("too long")
        version, *rest = _decoder.decode(header)
        _check_format(version)
        key, fields = _typed(rest, (str, list))
        call = _unpack_call(fields)
        numbers = _numbers_of(call)
        if min(numbers) < 0 or max(numbers) >= _MAX_NUMBER:
            raise ValueError("out of range")
    except _MALFORMED as error:
        raise ValueError("not a ticket") from error
    return Ticket(key, call)


_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decoder = json.JSONDecoder()
_MALFORMED = (ValueError, TypeError, LookupError, RecursionError)
_MAX_TICKET = 8192
_MAX_NUMBER = 2**58  # Past the year 9999.
_CALL_TYPES = tuple(map(type, Call("", "", 0, 0, 0)))
_numbers_of = itemgetter(*(i for i, kind in enumerate(_CALL_TYPES) if kind is int))
_CALL_DEFAULTS = tuple(Call._field_defaults.values())
_REQUIRED = len(_CALL_TYPES) - len(_CALL_DEFAULTS)
_USUAL = Call._fields.index("deadline")  # A plain unique call sets no field from here on.


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise NewerFormatError(f"format {version:d} needs a later celery_unique; upgrade this one")
    if version != FORMAT:
        raise ValueError("unknown format")


def _typed(fields: Any, types: tuple[type, ...]) -> Any:
    if tuple(map(type, fields)) != types:
        raise ValueError("wrong fields")
    return tuple(fields)


def _pack_call(call: Call) -> list[Any]:
    # Offsets, and no trailing defaults, keep the usual record under 100 bytes.
    fields = [*call] if any(call[_USUAL:]) else [*call[:_USUAL]]
    fields[3:5] = call.due - call.stamp, call.wake - call.due
    while len(fields) > _REQUIRED and not fields[-1]:
        fields.pop()
    return fields


def _unpack_call(fields: list[Any]) -> Call:
    fields += _CALL_DEFAULTS[len(fields) - _REQUIRED :]
    _typed(fields, _CALL_TYPES)
    fields[3] += fields[2]
    fields[4] += fields[3]
    return Call._make(fields)


def _unpack_run(run_id: Any, call: Any, *rest: Any) -> Run:
    run_id, *fields = _typed((run_id, *rest), (str, str, bool, int, int, int, bool))
    return Run(run_id, _unpack_call(call), *fields)
