"""What really happened in a history, judged against the guarantees.

Wherever a check stands back, a comment names the limit that it is allowing for.
"""

import math

from celery_unique import rules
from celery_unique.record import EMPTY, FOREIGN, TURN
from celery_unique.rules import Action, Mode
from tests.simulation.scenario import LEASE, MAX_SKEW, MILLISECOND, RETENTION
from tests.simulation.world import Violation

BLUR = MAX_SKEW + 130 * MILLISECOND  # Two clocks, a round trip, and the rounding of a due time.


class Job:
    """One call, as its caller knows it."""

    returned = math.inf
    result = None
    ticketless = False
    ordered = False  # The store saw it, so its place among the calls does not rest on a clock.
    unlucky = False  # Plain Celery would have lost it too, or its caller gave it up.
    may_repeat = False  # Plain Celery could have run it twice too.
    slow_to_end = False
    withdrawn = False
    revoked = False
    known_as_revoked = False
    died = False

    def __init__(self, call, began, follows):
        self.call, self.began, self.follows = call, began, follows
        self.holder = self
        self.joined = []
        self.finished = set()  # Attempts.

    def __repr__(self):
        return self.call.id

    def is_older_than(self, other):
        return self.returned + (0 if self.ordered and other.ordered else BLUR) < other.began


class Delivery:
    acknowledged = False
    cut_off = False
    released = False
    ended = False
    call = None
    ending = None
    admitted = started = 0
    bound = math.inf  # When its hold may end though it is alive.

    def __init__(self, run_id, message, skew):
        self.id, self.job, self.skew = run_id, message.job, skew
        self.serves = [message.arguments_of]

    def __repr__(self):
        return f"{self.id} of {self.job}"


class Referee:
    def __init__(self, world, scenario):
        self.world, self.policy, self.scenario = world, scenario.policy, scenario
        self.jobs, self.deliveries = {}, {}
        self.runs, self.live = [], []
        self.resends = 0
        self.tampered = False  # The record was wiped, or an operator ended its holds.
        self.holder, self.held_until = None, 0
        self.burst_due = math.inf
        self.debounced = self.policy.mode is Mode.DEBOUNCE
        world.on_swap = self._on_swap

    # What the actors report.

    def calls(self, call, follows):
        job = self.jobs[call.id] = Job(call, self.world.now, follows)
        self.world.log("call", call)
        return job

    def returns(self, job):
        if not job.ticketless:
            job.returned = self.world.now

    def receives(self, job):
        # A message with no ticket counts as a new call at each receipt.
        if job.returned == math.inf:
            job.began = self.world.now
        else:
            job.may_repeat = True
        job.returned = self.world.now

    def delivery(self, run_id, message, skew):
        delivery = self.deliveries[run_id] = Delivery(run_id, message, skew)
        return delivery

    def discards(self, job):
        job.unlucky = True
        job.result = job.result or "discarded"

    def forgets(self):
        self.tampered, self.holder = True, None
        for delivery in self.deliveries.values():
            delivery.released = delivery.released or delivery.call is not None

    def crashes(self, delivery):
        job = delivery.job
        self.stops(delivery)
        job.may_repeat = job.slow_to_end = True
        job.unlucky |= delivery.acknowledged
        # A run that is out of time is ended for good a moment before its failure is stored.
        job.unlucky |= bool(delivery.ending and delivery.ending.linger)
        if self.holder is job:
            self.holder = None
        for run in self.world.record.running:
            if run.id == delivery.id and not (run.redelivers or run.closing or run.call.until):
                job.died = True

    def begins(self, delivery, call):
        job, now, policy = delivery.job, self.world.now, self.policy
        self.world.log("body starts", delivery)
        delivery.call, delivery.started = call, now
        delivery.serves += job.joined
        if policy.unique_for:
            since = now if call.flags & TURN else job.call.due
            delivery.bound = since + policy.unique_for - BLUR
        holding = [other for other in self.live if self._holds(other)]
        if policy.max_running and len(holding) >= policy.max_running:
            raise Violation(f"overlap: {delivery} beside {holding}")
        if any(other.job is job for other in holding) and not job.ticketless:
            raise Violation(f"overlap: {job} beside itself")
        # A run that holds nothing cannot be told from its copies.
        job.may_repeat |= any(
            run.job is job and not (run.ended or self._holds(run)) for run in self.runs
        )
        if not (self.tampered or job.may_repeat):
            if call.attempt in job.finished:
                raise Violation(f"second run: {delivery}")
            if job.revoked:
                raise Violation(f"revoked, yet it runs: {delivery}")
            if job.result == "replaced":
                raise Violation(f"result changed: {delivery} was replaced")
        if self.debounced and not (
            policy.max_wait or call.attempt or self.tampered or job.withdrawn
        ):
            for served in delivery.serves[1:]:
                if now < served.call.due - BLUR and not job.finished and not job.may_repeat:
                    raise Violation(f"early: {delivery} cut short the quiet time of {served}")
        self.runs.append(delivery)
        self.live.append(delivery)

    def stops(self, delivery):
        if delivery in self.live:
            self.live.remove(delivery)

    def ends(self, delivery, ending):
        job = delivery.job
        if ending.final:
            job.finished.add(delivery.call.attempt)
        elif not ending.sequel:  # Its child died, and a copy may do what it could not.
            job.may_repeat = True
        if self.holder is job and not ending.sequel:
            self.held_until = 0

    def saves(self, delivery):
        delivery.job.result = "saved"

    # What the rules decide.

    def _on_swap(self, rule, arguments, before, verdict, heard):
        if heard:
            for call in verdict.replaced:
                self._replace(self.jobs[call.id])
            if verdict.action is Action.SUPERSEDED and rule.__name__ == "start":
                self._replace(self.jobs[verdict.call.id])
        getattr(self, f"_on_{rule.__name__}")(before, verdict, heard, *arguments)
        for run in verdict.dead:
            self._evict(self.deliveries[run.id])
        if self.policy.max_wait:
            self._check_deadline()

    def _on_call(self, before, verdict, heard, call, follows):
        job, now = self.jobs[call.id], self.world.now
        # Replaced between a lost reply and the driver's next try, it is taken for a new call.
        job.may_repeat |= job.result == "replaced"
        if verdict.action is Action.SKIP:
            holder = self.jobs[verdict.holder.id]
            if heard:
                job.holder, job.ordered = holder, True
                self._check_skip(job, holder, before, verdict)
            holder.joined.append(job)
        elif verdict.action is Action.SEND:
            job.ordered = heard
            absorbs = self.holder and (call.expires or not self.holder.call.expires)
            if absorbs and self.holder is not job and now < self.held_until and not follows:
                raise Violation(f"two holders: {job} and {self.holder}")
            if not self.debounced:
                self._hold(job, math.inf)
            elif self.burst_due == math.inf:
                self.burst_due = now + self.policy.max_wait

    def _check_skip(self, job, holder, before, verdict):
        now, policy = self.world.now, self.policy
        scheduler = job.follows.job if job.follows in self.live else None
        if holder is job or (holder is scheduler and verdict.holder is not before.waiting):
            raise Violation(f"skipped for itself: {job}")
        if verdict.holder is before.waiting and holder.call.expires and not job.call.expires:
            raise Violation(f"lost: {job} was absorbed by {holder}, which can expire")
        if self.debounced and job.call.fingerprint != holder.call.fingerprint:
            raise Violation(f"lost: {job} was left to {holder}, which has other arguments")
        if verdict.holder is before.cooling:
            return
        if holder.result == "saved" and not (
            holder.slow_to_end or holder.may_repeat or self.tampered
        ):
            raise Violation(f"not freed: {job} was skipped for {holder}, which has its result")
        counted_from_due = policy.unique_for and not (holder.call.flags & TURN or holder.ticketless)
        if counted_from_due and now > holder.call.due + policy.unique_for + BLUR:
            raise Violation(f"not freed: {holder} holds the key beyond unique_for")

    def _on_replace(self, before, verdict, heard, call):
        self.jobs[call.id].ordered = heard

    def _on_resend(self, before, verdict, heard, overdue, queue_empty, later):
        self.resends += verdict.action is Action.SEND

    def _on_withdraw(self, before, verdict, heard, call, forbid):
        if verdict.action is Action.DONE:
            job = self.jobs[call.id]
            job.unlucky, job.ordered, job.withdrawn = True, False, True
            job.revoked |= forbid
            self.burst_due = math.inf
            if self.holder is job:
                self.holder = None

    def _on_release(self, before, verdict, heard, shown):
        self.tampered, self.holder = True, None
        for run in before.running:
            self.deliveries[run.id].released |= run.id in shown

    def _on_start(self, before, verdict, heard, run):
        job = self.jobs[run.call.id]
        if job.ticketless and self.holder and self.holder.call.expires:
            self.holder = None  # It may have taken over.
        if verdict.action is Action.RUN:
            delivery = self.deliveries[run.id]
            delivery.admitted = delivery.admitted or self.world.now
            self.burst_due = math.inf
            if self.holder is job:
                # A start that a frozen store carries out late has a lease that is already over.
                holds = self.policy.mode is Mode.FINISHED and (
                    heard or not self.world.faults.outage
                )
                self._hold(job, self.world.now + LEASE if holds else 0)
        elif verdict.action is Action.SKIP:
            if not run.call.flags & FOREIGN or verdict.holder.token == run.call.token:
                raise Violation(f"lost: {job} was skipped at the worker for {verdict.holder.id}")
            if heard:
                job.holder = self.jobs[verdict.holder.id]
                job.result = job.result or "skipped"

    def _on_renew(self, before, verdict, heard, run_id):
        delivery = self.deliveries[run_id]
        if verdict.action is Action.MISSING:
            if self._holds(delivery) and delivery in self.live:
                raise Violation(f"hold lost: {delivery}")
        elif self.holder is delivery.job and self.held_until > self.world.now:
            self._hold(delivery.job, self.world.now + LEASE)

    def _on_end(self, before, verdict, heard, call, run_id, ending):
        job, delivery = self.jobs[call.id], self.deliveries[run_id]
        if ending.unsaved and any(run.id == run_id for run in self.world.record.running):
            # If its last `end` is a lease late, it cannot be told from a worker that died.
            delivery.bound = min(delivery.bound, self.world.now + LEASE - BLUR)
        else:
            delivery.ended |= verdict.action is Action.DONE or not ending.unsaved
        job.died &= verdict.action is not Action.DONE
        open_run = any(run.id == run_id and not run.closing for run in before.running)
        if self.holder is not job or not open_run:
            return
        # Only one call waits, so a retry that finds another waiting goes unrecorded.
        if ending.sequel and self.policy.mode is Mode.FINISHED and not before.waiting:
            self._hold(job, math.inf if not job.may_repeat else 0)
        elif ending.succeeded and self.policy.cooldown and heard and not job.may_repeat:
            self.held_until = self.world.now + self.policy.cooldown - BLUR

    def _hold(self, job, until):
        call, unique_for = job.call, self.policy.unique_for
        bounds = (until, call.expires or until, call.due + unique_for if unique_for else until)
        self.holder, self.held_until = job, min(bounds) - BLUR

    def _holds(self, delivery):
        # A run loses its hold if it cannot renew, to `unique_for`, or with its record.
        return not (delivery.cut_off or delivery.released or self.world.now > delivery.bound)

    def _replace(self, job):
        if job.call.flags & TURN:
            raise Violation(f"lost: {job} was to take its turn, but was replaced")
        if not job.result:
            job.result = "replaced" if not any(run.job is job for run in self.runs) else "ended"

    def _evict(self, delivery):
        if delivery in self.live and self._holds(delivery):
            raise Violation(f"hold lost: {delivery} was evicted alive")
        # Its `end` never came, so its copies are not recognised.
        delivery.job.may_repeat = True
        delivery.job.died = False

    def _check_deadline(self):
        record = self.world.record
        entries = [call for call in (record.waiting, record.owed) if call]
        if self.tampered or not entries or any(job.call.expires for job in self.jobs.values()):
            self.burst_due = math.inf
        elif all(call.due > self.burst_due + BLUR and not call.attempt for call in entries):
            raise Violation("starved: no pending call is due within max_wait")

    # What must be so once everything has come to rest.

    def check_nothing_lost(self):
        for job in self.jobs.values():
            job.ordered &= not self.tampered
        for job in self.jobs.values():
            # A skipped call shares its holder's fate.
            if job.unlucky or job.holder.unlucky:
                continue
            if not job.holder.result:
                raise Violation(f"lost: {job} has no result")
            if self.policy.mode is not Mode.FINISHED and not self._is_served(job):
                raise Violation(f"lost: no run began after {job}")

    def _is_served(self, job):
        if any(
            run.job is job.holder and (run.started >= job.began or job.ticketless)
            for run in self.runs
        ):
            return True
        return self.debounced and (
            any(not served.is_older_than(job) for run in self.runs for served in run.serves)
            # A replaced call shares the fate of the one that replaced it.
            or any(
                not served.is_older_than(job)
                for other in self.jobs.values()
                if other.unlucky
                for served in (other, *other.joined)
            )
        )

    def check_order(self):
        if not self.debounced or self.tampered:
            return
        # Runs that are allowed to overlap may reach their first line in either order.
        runs = sorted(self.runs, key=lambda run: run.admitted)
        for index, run in enumerate(runs):
            if not run.job.call.flags & TURN:
                for earlier in runs[:index]:
                    # Each receipt of a message with no ticket is stamped anew.
                    newest = max(earlier.serves, key=lambda job: job.began)
                    if all(job.is_older_than(newest) for job in run.serves):
                        raise Violation(f"out of order: {run} ran after {earlier}")

    def check_healed(self, probe):
        latest = probe.began + self.policy.debounce_for + LEASE
        if not (
            probe.holder.result and any(probe.began <= run.started <= latest for run in self.runs)
        ):
            raise Violation(f"mute: nothing ran for {probe}")
        for job in self.jobs.values():
            if job.died and not self.tampered:
                raise Violation(f"result hangs: nobody noticed that {job} died")
        world = self.world
        record = rules.current(world.record, world.now + MAX_SKEW)
        if any(not run.closing and not run.call.until for run in record.running):
            raise Violation("not freed: a run is still recorded")
        if world.record is not EMPTY and world.expires_at > world.now + 4 * RETENTION:
            raise Violation("not freed: the record outlives its retention")
