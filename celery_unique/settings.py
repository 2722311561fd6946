"""An app's `unique_*` settings, validated once."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from kombu.utils.imports import symbol_by_name

from celery_unique import spelling, values
from celery_unique.errors import ConfigurationError
from celery_unique.record import SECOND
from celery_unique.rules import Policy
from celery_unique.stores import Store, broker_namespace
from celery_unique.stores.schemes import checked_options, known_kind

_USUAL = Policy()
_PREFIX = re.compile(r"[^\s\x00-\x1f\x7f]{1,100}")


@dataclass(frozen=True)
class Settings:
    """Times are in microseconds."""

    backend: str | Store | None = field(repr=False)
    backend_options: Mapping[str, Any] = field(repr=False)
    prefix: str
    context: Callable[[], Any] | None
    lease: int
    retention: int
    max_countdown: int
    on_store_error: str


def read_settings(app: Any) -> Settings:
    conf = app.conf
    namespace = (conf.prefix or "").lower()
    ours = {n: n.lower().removeprefix(namespace) for n in conf if _is_ours(n, namespace)}
    spelling.check("The Celery configuration", ours.values(), spelling.SETTINGS)

    def get(name: str, default: Any = None) -> Any:
        # `add_defaults` would override the user's values, so defaults are applied here.
        value = conf.get(name, conf.get(name.upper()))
        value = value.strip() if isinstance(value, str) else value
        return default if value is None or value == "" else value

    timeout = (conf.broker_transport_options or {}).get("visibility_timeout") or 3600
    visibility = values.duration("visibility_timeout", timeout)
    retention = max(_USUAL.retention, 2 * visibility) / SECOND
    on_error = get("unique_on_store_error", "wait")
    backend = _backend(get("unique_backend"))
    backend_options = checked_options(get("unique_backend_options"))
    # `celery inspect conf` masks passwords in a URL and in a dict, but not in a list or in JSON.
    for written, name in ours.items():
        if name == "unique_backend" and isinstance(conf[written], (list, tuple)):
            conf[written] = backend
        elif name == "unique_backend_options" and isinstance(conf[written], str):
            conf[written] = backend_options
    return Settings(
        backend=backend,
        backend_options=backend_options,
        prefix=_prefix(app, get("unique_prefix")),
        context=_function(get("unique_context")),
        lease=values.duration("unique_lease", get("unique_lease", _USUAL.lease / SECOND), 0.1),
        retention=values.duration("unique_retention", get("unique_retention", retention)),
        max_countdown=min(_USUAL.max_countdown, visibility // 2),
        on_store_error=values.choice("unique_on_store_error", on_error, "wait", "run", "raise"),
    )


def _is_ours(name: Any, namespace: str) -> bool:
    return isinstance(name, str) and name.lower().startswith(f"{namespace}unique_")


def _backend(value: Any) -> str | Store | None:
    if isinstance(value, (list, tuple)) and all(isinstance(url, str) for url in value):
        value = ";".join(value)
    if isinstance(value, str):
        known_kind(value, "unique_backend")
    if value is None or isinstance(value, (str, Store)):
        return value
    raise ConfigurationError(f"unique_backend is a {type(value).__name__}; give a URL or a Store.")


def _prefix(app: Any, chosen: Any) -> str:
    global_prefix, virtual_host = broker_namespace(app)
    if chosen is None:
        chosen = f"unique:{quote(virtual_host, safe='/')}"
    if not isinstance(chosen, str) or not _PREFIX.fullmatch(chosen.rstrip(":")):
        raise ConfigurationError(
            f"unique_prefix is {chosen!r}; give up to 100 characters, with no spaces."
        )
    return global_prefix + chosen.rstrip(":")


def _function(value: Any) -> Callable[[], Any] | None:
    problem = f"unique_context is {value!r}; give a function of no arguments, or its dotted path."
    try:
        function: Callable[[], Any] | None = symbol_by_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(problem) from error
    if function is not None and not callable(function):
        raise ConfigurationError(problem)
    try:
        with suppress(ValueError):  # A built-in, such as a context variable's `get`.
            _ = function and inspect.signature(function).bind()
    except TypeError:
        raise ConfigurationError(problem) from None
    return function
