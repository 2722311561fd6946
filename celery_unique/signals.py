"""Each outcome is sent once, in the process that decided it. Logging and metrics subscribe.

Except for the store's two, the sender is the task, and `key` and `task_id` come with it.
"""

from celery.utils.dispatch import Signal

#: A call was published.
task_sent = Signal(name="task_sent")

#: A call gave way to `holder_id`, which has been due or running for `holder_age` seconds.
#: Also sent: `args` and `kwargs`. `task_id` is `None` unless the call had an id of its own.
task_skipped = Signal(name="task_skipped")

#: A debounced call will not run, because `successor_id` runs in its place.
task_debounced = Signal(name="task_debounced")

#: A message went back to its queue for `countdown` seconds, for a `reason`.
task_put_off = Signal(name="task_put_off")

#: A worker discarded an outdated message or a spare copy, for a `reason`.
message_dropped = Signal(name="message_dropped")

#: A run began, `waited` seconds after it was due.
run_started = Signal(name="run_started")

#: A dead run's hold was ended, or a missing message was sent again; `reason` says which.
lock_recovered = Signal(name="lock_recovered")

#: A run that is still alive no longer holds its key.
lock_lost = Signal(name="lock_lost")

#: The sender, a store, raised `error`. `first` is true at the start of an outage.
store_failed = Signal(name="store_failed")

#: The sender, a store, takes writes again.
store_recovered = Signal(name="store_recovered")
