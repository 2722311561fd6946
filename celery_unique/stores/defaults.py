"""Find the store that an app's callers and workers already share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from celery.exceptions import ImproperlyConfigured

from celery_unique.errors import ConfigurationError
from celery_unique.stores.base import Store
from celery_unique.stores.schemes import checked_options, kind_of, open_store, scheme_of
from celery_unique.stores.urls import UNREADABLE, split, split_list

if TYPE_CHECKING:
    from celery import Celery

# What says who we are and where the data is. Timeouts and retries tuned for Celery are not ours.
_REDIS_IDENTITY = ("db", "username", "password", "credential_provider")
_SENTINEL = ("master_name", "min_other_sentinels", "sentinel_kwargs")


def default_store(app: Celery[Any], options: Mapping[str, Any] | None = None) -> Store:
    """Open the Redis broker, else the result backend, else a store as local as the broker is."""
    broker = _broker(app)
    kind = _kind(broker)
    backend = _backend_url(app)
    derived: dict[str, Any] = {}
    if kind == "redis":
        url, derived = _redis_broker(broker)
    elif _is_shared(backend, broker):
        url, derived = _result_backend(app, backend)
    elif kind == "memory":
        url = "memory://"
    elif kind == "filesystem":
        # Callers and workers may have the two folders the other way round.
        folders = [
            broker.transport_options.get(f"data_folder_{w}", f"data_{w}") for w in ("in", "out")
        ]
        url = f"file://{quote(min(map(os.path.realpath, folders)))}/unique"
    else:
        scheme = scheme_of(backend)
        why = "there is no result backend that is a store"
        if kind_of(backend):
            why = f"the {scheme}:// result backend is not shared between hosts"
        raise ConfigurationError(
            f"Unique tasks need a store that every caller and worker shares, but the broker is not "
            f"Redis and {why}. Set unique_backend (CELERY_UNIQUE_BACKEND in Django's settings), "
            "for example to 'redis://localhost:6379/0'."
        )
    return open_store(url, derived | checked_options(options))


def broker_namespace(app: Celery[Any]) -> tuple[str, str]:
    """Return the broker's `global_keyprefix`, and its virtual host or database number."""
    broker = _broker(app)
    prefix = str(broker.transport_options.get("global_keyprefix") or "")
    kind = _kind(broker)
    if kind == "redis":
        return prefix, str(_redis_broker(broker)[1]["db"])
    return prefix, (broker.virtual_host or "/") if kind == "amqp" else ""


def result_key_prefix(app: Celery[Any]) -> str:
    """Return the result backend's `global_keyprefix`, if that backend is the default store."""
    broker = _broker(app)
    if _kind(broker) == "redis" or not _is_shared(_backend_url(app), broker):
        return ""
    prefix = str((app.conf.result_backend_transport_options or {}).get("global_keyprefix") or "")
    return prefix if not prefix or prefix[-1] in ":_-." else f"{prefix}_"  # As Celery ends it.


def _backend_url(app: Celery[Any]) -> str:
    backend = app.backend_cls or app.conf.result_backend
    backend = backend.strip() if isinstance(backend, str) else ""
    # A bare name leaves the address to other settings.
    if backend in ("db", "database") and app.conf.database_url:
        return f"db+{app.conf.database_url}"
    if backend == "cache" and app.conf.cache_backend:
        return f"cache+{app.conf.cache_backend}"
    return "redis://" if backend == "redis" else backend


def _broker(app: Celery[Any]) -> Any:
    """Let kombu read the broker's URL and settings. It does not connect."""
    try:
        return app.connection_for_write()
    except ValueError:
        raise ConfigurationError(UNREADABLE.replace("store", "broker")) from None
    except (KeyError, TypeError):
        raise ConfigurationError(
            "Celery refuses the broker URL. Check its scheme, and the options in its query."
        ) from None
    except ImportError as error:
        raise ConfigurationError(f"The broker needs {error.name}. Install it.") from error


def _kind(broker: Any) -> str:
    return str(broker.get_transport_cls().driver_type)


def _redis_broker(broker: Any) -> tuple[str, dict[str, Any]]:
    from kombu.transport.redis import SentinelTransport

    from celery_unique.stores.redis_options import database_number

    options = {
        "db": broker.virtual_host,
        "username": broker.userid,
        "password": broker.password,
        "credential_provider": getattr(broker, "credential_provider", None),
    }
    if isinstance(broker.ssl, Mapping) and broker.ssl:
        options |= {"ssl": True, **broker.ssl}
    host = broker.hostname or "localhost"
    if "://" in host:
        socket = split(host)
        url = f"redis+socket:///{quote(socket.path)}"
        options |= {"username": socket.username, "password": socket.password, **socket.query}
        options["db"] = options.pop("virtual_host", options["db"])
    elif issubclass(broker.get_transport_cls(), SentinelTransport):
        listed = [split(url.strip()) for url in broker.alt]
        sentinels = [(each.host, each.port) for each in listed] or [(host, broker.port)]
        url = ";".join(f"sentinel://{_netloc(*sentinel)}" for sentinel in sentinels)
        options |= _only(broker.transport_options, _SENTINEL)
    else:
        url = f"redis://{_netloc(host, broker.port)}"
    return url, options | {"db": database_number(options["db"])}


def _is_shared(backend: str, broker: Any) -> bool:
    """Tell whether this result backend is a store that reaches as far as the broker does."""
    kind = kind_of(backend)
    if kind == "file" or "+sqlite" in scheme_of(backend):
        in_memory = backend.endswith("://") or ":memory:" in backend
        local = _kind(broker) in ("memory", "filesystem") or "sqlite" in scheme_of(
            broker.hostname or ""
        )
        return local and not in_memory
    return kind not in (None, "memory")


def _result_backend(app: Celery[Any], url: str) -> tuple[str, dict[str, Any]]:
    conf, kind = app.conf, kind_of(url)
    if kind in ("redis", "redis_sentinel"):
        # Celery's complaint about a malformed URL may quote its password.
        split(url) if kind == "redis" else split_list(url)
        try:
            # The backend merges its URL with the redis_* settings, and does not connect.
            params = app.backend.connparams  # type: ignore[attr-defined]
        except (ValueError, ImportError, ImproperlyConfigured) as error:
            raise ConfigurationError(f"Celery refuses the result backend: {error}") from error
        options = _only(params, _REDIS_IDENTITY + tuple(p for p in params if p.startswith("ssl_")))
        if kind == "redis":
            return url, options | _only(params, ("host", "port"))
        return url, options | _only(conf.result_backend_transport_options or {}, _SENTINEL)
    if kind == "sql":
        return url, _only(conf.database_engine_options or {}, ("connect_args", "creator"))
    if kind == "dynamodb":
        # The URL's table is sized for results, and may never expire its items.
        endpoint = conf.get("dynamodb_endpoint_url")
        table = f"{split(url).path or 'celery'}_unique"
        return url, {"table": table} | ({"endpoint_url": endpoint} if endpoint else {})
    return (f"{url.rstrip('/')}/unique" if kind == "file" else url), {}


def _only(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _netloc(host: str | None, port: int | None) -> str:
    host = f"[{host}]" if host and ":" in host else host or "localhost"
    return f"{host}:{port}" if port else host
