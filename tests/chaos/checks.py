"""What must hold of a history. Each check yields a line for each breach."""

from collections import Counter
from itertools import pairwise

from celery import states


def overlaps(history):
    for key, runs in history.runs_by_key.items():
        for earlier, later in pairwise(runs):
            if later.start < earlier.end:
                yield f"{key}: {later.task_id} started while {earlier.task_id} ran"


def older_calls_after_newer(history):
    for key, runs in history.runs_by_key.items():
        for earlier, later in pairwise(runs if key[0].endswith("debounce") else ()):
            if later.number < earlier.number:
                yield f"{key}: call {later.number} ran after call {earlier.number}"


def mute_keys(history):
    for call in history.calls:
        key, runs = (call.task, call.item), history.runs_by_id[call.task_id]
        last = next((run for run in reversed(runs) if run.start < call.time), None)
        if call.duplicate and last and last.killed and call.began > last.end + 2 * history.lease:
            # Unless its message is on its way back, the holder is a dead run.
            back = history.events("received", call.task_id) + history.events(
                "sending", call.task_id
            )
            if not any(last.end < entry.time < call.time + history.lease for entry in back):
                yield f"{key}: call {call.number} gave way to the dead {call.task_id}"
        if call.probe:
            [probed] = history.events("probed")
            if not any(call.began < run.end and run.start < probed.time for run in runs):
                yield f"{key}: a call two leases after the last kill did not run"


def lost_calls(history):
    for call in history.calls:
        if fate(history, call) == "lost":
            yield f"{call.task, call.item}: call {call.number} ({call.task_id}) was lost"


def repeated_runs(history):
    """An attempt runs again only if a kill came between it and its acknowledgement."""
    for task_id, runs in history.runs_by_id.items():
        whole = [run for run in runs if run.last_attempt and not run.killed]
        for earlier, _ in pairwise(whole):
            if not any(abs(kill.time - earlier.end) < history.lease for kill in history.kills):
                yield f"{earlier.key}: {task_id} ran to its end twice"


def hanging_results(history):
    for result in history.events("result"):
        if result.state not in states.READY_STATES and not _died_unstarted(history, result.task_id):
            yield f"{result.task_id} was left {result.state}"


CHECKS = (overlaps, older_calls_after_newer, mute_keys, lost_calls, repeated_runs, hanging_results)


def breaches(history):
    return {check.__name__.replace("_", " "): list(check(history)) for check in CHECKS}


def fate(history, call):
    """What became of a call, or of the holder that it gave way to."""
    early, runs = call.task.startswith("early"), history.runs_by_id[call.task_id]
    if call.task.endswith("processing"):  # It promises a run that begins after the call.
        runs = [run for run in runs if run.start > call.began]
    if any(run.last_attempt and not run.killed for run in runs):
        return "shared a run" if call.duplicate else "ran"
    same_key = history.runs_by_key[call.task, call.item]
    if call.task.endswith("debounce") and any(run.number > call.number for run in same_key):
        return "replaced by a newer call that started"
    if early and runs and runs[-1].killed:
        return "killed while running, acknowledged early"
    return _died_unstarted(history, call.task_id, early) or "lost"


def fates(history):
    return Counter(fate(history, call) for call in history.calls)


def _died_unstarted(history, task_id, early=True):
    """The two moments in which a kill takes a message from plain Celery too."""
    accepted, finished = history.events("accepted", task_id), history.events("postrun", task_id)
    if early and accepted:
        last = accepted[-1]
        kill = history.kill_of(last.child, last.time)
        returned = any(e.pid == last.child and e.time > last.at for e in finished)
        started = any(run.killed for run in history.runs_by_id[task_id][-1:])
        if kill and not returned and not started:
            return "killed between an early acknowledgement and the body"
    # Kombu pops a message from Redis, and only then notes it as unacknowledged.
    sent = history.events("sending", task_id)[-1].time
    arrived = any(entry.time > sent for entry in history.events("received", task_id))
    if not arrived and any(kill.whole and abs(kill.time - sent) < 0.5 for kill in history.kills):
        return "popped from Redis by a worker as it was killed"
    return None
