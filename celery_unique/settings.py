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
from celery_unique.stores import Store, broker_namespace, result_key_prefix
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
    visibility: int  # How long the broker waits before it delivers a message again.
    on_store_error: str

    @property
    def max_countdown(self) -> int:
        return min(_USUAL.max_countdown, self.visibility // 2)


def read_settings(app: Any) -> Settings:
    conf = app.conf
    # Celery's old names, which have no namespace, begin with CELERY_ too.
    namespace = f"{(app.namespace or 'celery').rstrip('_').lower()}_"
    ours = {n: n.lower().removeprefix(namespace) for n in conf if _is_ours(n, namespace, app)}
    spelling.check("The Celery configuration", ours.values(), spelling.SETTINGS)

    def get(name: str, default: Any = None) -> Any:
        # `add_defaults` would override the user's values, so defaults are applied here.
        value = conf.first(name, name.upper(), f"{namespace}{name}".upper())
        value = value.strip() if isinstance(value, str) else value
        return default if value is None or value == "" else value

    visibility = _visibility(app)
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
        prefix=_prefix(app, get("unique_prefix"), derived=backend is None),
        context=_function(get("unique_context")),
        lease=values.duration("unique_lease", get("unique_lease", _USUAL.lease / SECOND), 0.1),
        retention=values.duration("unique_retention", get("unique_retention", retention)),
        visibility=visibility,
        on_store_error=values.choice("unique_on_store_error", on_error, "wait", "run", "raise"),
    )


def _is_ours(name: Any, namespace: str, app: Any) -> bool:
    starts = (f"{namespace}unique_", *(() if app.namespace else ("unique_",)))
    return isinstance(name, str) and name.lower().startswith(starts)


def _visibility(app: Any) -> int:
    timeout = (app.conf.broker_transport_options or {}).get("visibility_timeout") or 3600
    with suppress(TypeError, ValueError):
        timeout = min(float(timeout), values.MAX_SECONDS / 2)  # A huge one stands for "never".
    return values.duration("visibility_timeout", timeout)


def _backend(value: Any) -> str | Store | None:
    if isinstance(value, (list, tuple)) and all(isinstance(url, str) for url in value):
        value = ";".join(value)
    if isinstance(value, str):
        known_kind(value, "unique_backend")
    if value is None or isinstance(value, (str, Store)):
        return value
    raise ConfigurationError(f"unique_backend is a {type(value).__name__}; give a URL or a Store.")


def _prefix(app: Any, chosen: Any, derived: bool) -> str:
    global_prefix, virtual_host = broker_namespace(app)
    global_prefix = global_prefix or (result_key_prefix(app) if derived else "")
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
