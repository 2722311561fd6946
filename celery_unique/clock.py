"""The time that the rules are given. The pytest fixture replaces it, so call `clock.now()`."""

import time


def now() -> int:
    """Microseconds since the epoch."""
    return time.time_ns() // 1000
