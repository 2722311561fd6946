"""Tell a Redis outage from a wrong configuration."""

from __future__ import annotations

import re

from redis import exceptions

DRIVER_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

_AUTH_ERRORS = (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)
_CREDENTIALS = "Check the user name and password."

# Redis gives these no error class of their own, and redis-py keeps only the text of TLS errors.
_FIXES = {
    r"AUTH .*without any password|running in protected mode": _CREDENTIALS,
    r"DB index is out of range|Invalid Database": "Check the database number.",
    r"SELECT is not allowed": "This server is part of a cluster; use redis+cluster://.",
    r"[Cc]luster (mode is not enabled|support disabled)": (
        "Use redis:// for a single server; on a cluster, let this user run CLUSTER SLOTS."
    ),
    r"ACL failure|user executing the script|no permissions|unknown command": (
        "Let this user run EVAL, GET, SET, DEL, SCAN, MGET, TIME and INFO on the store's keys, "
        "and on a cluster COMMAND and CLUSTER SLOTS."
    ),
    r"CERTIFICATE_|_ALERT_.*(CERTIFICATE|UNKNOWN_CA)|WRONG_VERSION_NUMBER|PEM lib|KEY_VALUES": (
        "Check the scheme and the ssl_ options."
    ),
    r"No such master": "Check master_name.",
    r"Protocol [Ee]rror": "Check that this is a Redis server's port.",
}


def fix_for(error: BaseException | None) -> str | None:
    """Say how to mend the configuration behind an error, or nothing if it is an outage."""
    if error is None:
        return None
    if isinstance(error, _AUTH_ERRORS):
        return _CREDENTIALS
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, str(error)))
    return next(fixes, None) or fix_for(error.__cause__)
