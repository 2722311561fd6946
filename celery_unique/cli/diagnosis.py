"""Weigh a record against the broker and the workers, and say what is going on."""

from __future__ import annotations

from typing import NamedTuple

from celery_unique import clock
from celery_unique.cli.catalog import Catalog, Found
from celery_unique.cli.output import age, when
from celery_unique.cli.survey import Survey
from celery_unique.record import Run
from celery_unique.rules import next_look
from celery_unique.views import Lock

RUN_NOW = 'To run it sooner, call it with duplicates="wait".'


class Diagnosis(NamedTuple):
    verdict: str
    summary: str
    advice: str


def diagnose(catalog: Catalog, survey: Survey, found: Found) -> Diagnosis:
    lock = found.lock
    if lock is None:
        advice = "If calls are still skipped, check their arguments and run `unique doctor` there."
        return Diagnosis("free", "Free: the next call is accepted.", advice)
    if lock.state == "cooling down":
        summary = f"Cooling down after a successful run; that ends {when(lock.call.until)}."
        return Diagnosis("cooling down", summary, "Wait, or `unique release` to end it now.")
    diagnosis = _run(survey, lock, lock.run) if lock.run else _message(survey, found, lock)
    if diagnosis.verdict == "orphaned":
        # Asking takes time, in which the message may have been run.
        now = catalog.read(found.locks, lock.key)
        if now is None or (now.call, now.run) != (lock.call, lock.run):
            return Diagnosis("changed", "The key changed while it was checked.", "Look again.")
    return diagnosis


def _run(survey: Survey, lock: Lock, run: Run) -> Diagnosis:
    summary = f"Running on {run.worker} for {age(run.started)}"
    confirmed = lock.task_id in survey.holders
    if lock.state == "running" and confirmed:
        return Diagnosis("running", f"{summary}.", "Wait for it. If it hangs, set a time_limit.")
    if lock.state == "running":
        advice = f"If that worker has died, its lease lapses {when(run.lease)}, and frees the key."
        return Diagnosis("running", f"{summary}, though no worker confirms it.", advice)
    if confirmed:
        advice = "Calls are no longer skipped. Run `unique doctor`: it may not reach the store."
        return Diagnosis("unrenewed", f"{summary}, but it has stopped renewing its lease.", advice)
    summary = f"Orphaned: {run.worker} is gone, and its lease lapsed {when(run.lease)}."
    return Diagnosis("orphaned", summary, "The next call is accepted, and clears it away.")


def _message(survey: Survey, found: Found, lock: Lock) -> Diagnosis:
    call, queue, worker = lock.call, survey.queue(found), survey.holders.get(lock.task_id)
    length = survey.lengths.get(queue.name) if queue else None
    now = clock.now()
    due = f"due {when(call.due)}, at {lock.due:%Y-%m-%d %H:%M:%S} UTC"
    unread = length and not worker and survey.asked and not survey.readers(queue.name)
    if unread and not survey.has_silent_reader(queue.name):
        summary = f"Queued in {queue.name!r} and {due}, but nobody consumes that queue."
        advice = f"Start a worker with `-Q {queue.name}`. (A busy solo worker cannot answer.)"
        return Diagnosis("no consumer", summary, advice)
    # RabbitMQ may keep a delayed message in a queue of its own.
    findable = survey.asked and (survey.driver == "redis" or now >= call.wake)
    if length == 0 and not worker and findable and found.guard:
        look = next_look(call, found.guard.policy)
        heals = f"It heals {when(look)}: from then, a call" if look > now else "The next call"
        heals += " sends it again."
        if survey.may_be_taken(call.id, queue.name):
            summary = "Taken by a worker that does not answer: a busy solo pool, or a dead worker."
            return Diagnosis("taken", summary, f"The broker redelivers a dead worker's. {heals}")
        summary = f"Orphaned: its message is neither in the queue {queue.name!r} nor in a worker."
        return Diagnosis("orphaned", summary, f"{heals} `unique release` frees the key now.")
    if now < call.due:
        if call.attempt:
            advice = f"The key is held between retries; shorten their schedule. {RUN_NOW}"
            return Diagnosis("retrying", f"In retry {call.attempt}, {due}.", advice)
        if call.fingerprint:
            advice = "Each call moves this, up to max_wait. One with countdown=0 runs at once."
            return Diagnosis("debouncing", f"Debouncing: {due}.", advice)
        return Diagnosis("scheduled", f"Scheduled: {due}.", RUN_NOW)
    if worker:
        summary = f"Received by {worker}, where it awaits a free slot, its rate limit or its turn."
        return Diagnosis("reserved", summary, "Wait, or add workers.")
    if length:
        summary = f"Queued in {queue.name!r}, whose length is {length}."
        return Diagnosis("queued", summary, "Wait, or add workers.")
    advice = "Name it by task and arguments, with the broker and a worker up."
    return Diagnosis("unknown", f"Waiting, {due}; its message could not be traced.", advice)
