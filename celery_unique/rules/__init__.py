"""Every decision, as pure functions: `rule(record, now, policy, ...) -> (record, verdict)`.

A rule that changes nothing returns the record that it was given, so nothing is written.
"""

from celery_unique.rules.calling import call, next_look, release, resend, withdraw
from celery_unique.rules.debouncing import replace
from celery_unique.rules.expiry import current, lifetime
from celery_unique.rules.running import Ending, end, renew, start
from celery_unique.rules.terms import Action, Mode, Policy, Verdict

__all__ = [
    "Action",
    "Ending",
    "Mode",
    "Policy",
    "Verdict",
    "call",
    "current",
    "end",
    "lifetime",
    "next_look",
    "release",
    "renew",
    "replace",
    "resend",
    "start",
    "withdraw",
]
