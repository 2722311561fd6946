"""A run's start, its lease and its end."""

from __future__ import annotations

from typing import NamedTuple

from celery_unique.record import COPIES, FOREIGN, TURN, UNSEEN, Call, Record, Run
from celery_unique.rules import debouncing, pending, turns
from celery_unique.rules.calling import admit
from celery_unique.rules.expiry import bury, is_stale, outlast
from celery_unique.rules.terms import Action, Decision, Mode, Policy, Verdict

MAX_UNLIMITED_RUNS = 32  # With no `max_running`, further runs go unrecorded to bound the record.


class Ending(NamedTuple):
    succeeded: bool = False
    final: bool = True  # Copies of this attempt must not run.
    sequel: Call | None = None  # The retry or the requeued message that carries the call on.
    unsaved: bool = False  # The result and the continuations have yet to go out.
    linger: int = 0  # How long the body may take to stop.


def start(record: Record, now: int, policy: Policy, run: Run) -> Decision:
    """A message reaches a worker: run it, put it off, or drop it."""
    if mine := _find(record, run.id):
        return record, Verdict(Action.RUN, mine.call)  # Our own write; its reply was lost.
    call = _identify(record, run.call)
    if is_stale(record, call):
        return record, Verdict(Action.STALE, call)
    record, dead = _evict(record, now, policy)
    record, verdict = _start(record, now, policy, run._replace(call=call))
    return record, verdict._replace(dead=dead) if dead else verdict


def renew(record: Record, now: int, policy: Policy, run_id: str) -> Decision:
    run = _find(record, run_id)
    if not run:
        return record, Verdict(Action.MISSING)
    renewed = run._replace(lease=now + policy.lease, noticed=0)
    return _rewrite(record, run, renewed), Verdict(Action.DONE)


def end(
    record: Record, now: int, policy: Policy, call: Call, run_id: str, ending: Ending
) -> Decision:
    """A delivery is over. This may be applied again, with what has been learned since."""
    run, sequel = _find(record, run_id), ending.sequel
    call = run.call if run else call
    linger, final = ending.linger, ending.final
    if ending.unsaved and call.flags & COPIES and (not run or run.redelivers):
        # If the worker dies before the result is saved, the redelivery must still run.
        linger, final = policy.lease, False
    if run:
        record = record if run.closing else turns.learn(record, now, run)
        closing = run._replace(closing=True, lease=now + linger) if linger else None
        record = _rewrite(record, run, closing)
    if not sequel or sequel.attempt > call.attempt:
        record = pending.rewrite(record, call, None)  # There if it ended without a recorded start.
        if final:
            record = bury(record, now, policy, call)
    if run and sequel and not run.closing:  # The first ending says whether the call goes on.
        record = _reenter(record, now, policy, call, sequel)
    if run and ending.succeeded and policy.cooldown and not sequel:
        record = record._replace(cooling=call._replace(until=now + policy.cooldown))
    elif not (ending.succeeded or sequel) and record.cooling and record.cooling.token == call.token:
        record = record._replace(cooling=None)
    if record.floor:
        record = outlast(record, now, policy, sequel or call)
    return record, Verdict(Action.DONE if run else Action.MISSING)


def _start(record: Record, now: int, policy: Policy, run: Run) -> Decision:
    call = run.call
    for other in record.running:
        if other.call.token == call.token and other.call.attempt == call.attempt:
            # Dropping this copy would lose the call if that run turns out to be dead.
            record = _rewrite(record, other, other._replace(call=other.call.flagged(COPIES)))
            wake = now + min(policy.heartbeat, policy.max_countdown)
            return record, Verdict(Action.TWIN, call._replace(flags=call.flags | COPIES, wake=wake))

    record, verdict = _admit(record, now, policy, call)
    if verdict.action is Action.SUPERSEDED:
        return debouncing.shut_out(record, now, policy, call), verdict
    if verdict.action is Action.SKIP:
        return record, verdict._replace(call=call)
    if entry := pending.find(record, call):
        call = (entry if entry.attempt == call.attempt else call).flagged(call.flags | entry.flags)
    if call.flags & (FOREIGN | UNSEEN):
        call = call._replace(flags=call.flags & ~(FOREIGN | UNSEEN))

    debounced = policy.mode is Mode.DEBOUNCE
    if debounced and not call.flags & TURN and now < call.due:
        wake = min(max(call.due, now + turns.MIN_WAIT), now + policy.max_countdown)
    elif _is_busy(record, now, policy, call):
        record, wake = turns.take_turn(record, now, policy)
    else:
        record, older = pending.rewrite(record, call, None), tuple[Call, ...]()
        if debounced:
            record, older = debouncing.overtake(record, now, policy, call)
        record, call = _occupy(record, now, policy, run._replace(call=call))
        return record, Verdict(Action.RUN, call, replaced=verdict.replaced + older)
    call = call._replace(flags=call.flags | COPIES, wake=wake)
    record = pending.rewrite(record, call, call)
    return record, Verdict(Action.PUT_OFF, call, replaced=verdict.replaced)


def _identify(record: Record, call: Call) -> Call:
    """Add what the record knows of a call to what its message says."""
    # A message with no ticket but a holder's task id is a copy of that holder.
    if call.flags & FOREIGN:
        for held in record.calls:
            if held.id == call.id and held.attempt <= call.attempt:
                return held._replace(flags=held.flags | COPIES, attempt=call.attempt)
    if any(ended.token == call.token for ended in record.ended):
        return call.flagged(COPIES)
    return call


def _admit(record: Record, now: int, policy: Policy, call: Call) -> Decision:
    """Apply the caller's rules to a message whose caller did not, or not yet."""
    if not call.flags & TURN:
        if policy.mode is Mode.DEBOUNCE:
            return debouncing.replace(record, now, policy, call)
        if call.flags & FOREIGN and not pending.find(record, call):
            return admit(record, now, policy, call)
    return record, Verdict(Action.DONE)


def _evict(record: Record, now: int, policy: Policy) -> tuple[Record, tuple[Run, ...]]:
    """A lapsed run gets one more heartbeat, or a stalled store would evict live runs."""
    dead = []
    for run in record.running:
        if run.lease <= now and not run.noticed:
            record = _rewrite(record, run, run._replace(noticed=now))
        elif run.noticed and run.noticed + policy.heartbeat <= now:
            record = _rewrite(record, run, None)
            dead.append(run)
    return record, tuple(dead)


def _is_busy(record: Record, now: int, policy: Policy, call: Call) -> bool:
    if 0 < policy.max_running <= len(record.running):
        return True
    # Whatever the limit, wait for a lapsed run's fate and for this call's last attempt.
    return any(run.noticed or run.call.token == call.token for run in record.running)


def _occupy(record: Record, now: int, policy: Policy, run: Run) -> tuple[Record, Call]:
    call = run.call
    if policy.unique_for and not call.until:  # Its caller did not hear from the store.
        call = call._replace(until=call.due + policy.unique_for)
    late = 0 < call.until <= now
    if policy.unique_for and (call.flags & TURN or (late and policy.mode is not Mode.FINISHED)):
        call = call._replace(until=now + policy.unique_for)
    elif late or (not policy.max_running and len(record.running) >= MAX_UNLIMITED_RUNS):
        return record, call
    run = run._replace(call=call, started=now, lease=now + policy.lease)
    return record._replace(running=(*record.running, run)), call


def _reenter(record: Record, now: int, policy: Policy, call: Call, sequel: Call) -> Record:
    """A retry or a requeue keeps the key, where the run was holding it."""
    if record.waiting or call.flags & TURN or policy.mode is Mode.PROCESSING:
        return record
    if is_stale(record, sequel) or debouncing.is_superseded(record, now, policy, sequel):
        return record
    # It belongs to no burst any more, and no identical call may join it.
    sequel = sequel._replace(fingerprint="", deadline=0, looked=0, resent=0, until=call.until)
    return record._replace(waiting=sequel.flagged(call.flags & COPIES))


def _find(record: Record, run_id: str) -> Run | None:
    for run in record.running:
        if run.id == run_id:
            return run
    return None


def _rewrite(record: Record, old: Run, new: Run | None) -> Record:
    running = (new if run.id == old.id else run for run in record.running)
    return record._replace(running=tuple(run for run in running if run))
