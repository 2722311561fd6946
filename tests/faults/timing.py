"""The short lease that these tests run under."""

import time

LEASE = 2


def let_leases_pass(count):
    """For a test of what time alone does, or must not do."""
    time.sleep(count * LEASE + 0.05)
