"""Which of a call's arguments make it the same as another call."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any

from celery_unique.canonical import LongText, NoStableForm, canonical, holds_set, is_model
from celery_unique.errors import ConfigurationError

LONG_TEXT = 4096

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Identity:
    """Built from a task's `run`, as its class holds it, and its `unique_id` or `debounce_id`."""

    def __init__(self, run: Any, task_name: str, option: str, chosen: Any) -> None:
        self.option = option
        self._body = getattr(run, "__func__", run)
        parameters = list(signature_of(self._body).parameters.values())
        if not isinstance(run, staticmethod) and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]  # The task itself.
        self._signature = inspect.Signature(parameters)
        self.parameters = self._signature.parameters
        named = [p for p in parameters if p.kind not in _VARIADIC]
        self._required = [p.name for p in named if p.default is p.empty]
        self._defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self._positional = [p.name for p in named if p.kind in _POSITIONAL]

        #: The user's choice: a function, or parameter names. Neither means all the arguments.
        self.function: Callable[..., Any] | None = chosen if callable(chosen) else None
        self.names: tuple[str, ...] | None = None
        self._where = where = f"{task_name}: {option}"
        if self.function:
            self._plan_function(where, signature_of(self.function))
        elif chosen is not None:
            self.names = self._read_names(where, chosen)
        self.chosen = chosen is not None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by parameter. Raise `TypeError` if they do not fit."""
        if not kwargs and len(self._required) <= len(args) <= len(self._positional):
            given = dict(zip(self._positional, args, strict=False))
            if not self._required or self._required[-1] in given:
                return given  # The usual call, at a tenth of the cost of `Signature.bind`.
        return self._signature.bind(*args, **kwargs).arguments

    def bind_keywords(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """For a body whose decorator supplies arguments, so that positions say nothing."""
        needed = self._keywords if self.function else self.names
        if needed is None or not kwargs.keys() >= {*needed}:
            raise ConfigurationError(
                f"{self._where} cannot match these arguments to the parameters, as a decorator "
                "changes them; pass the ones that it uses by keyword."
            )
        return dict(kwargs)

    def whole(self, given: dict[str, Any]) -> list[Any]:
        """Every argument. Defaults are left out, so a new parameter with one changes no key."""
        required, optional = [], {}
        for name, value in given.items():  # They come in the parameters' order.
            sent = self._as_sent(name, value)
            if name in self._required:
                required.append(sent)
            elif not self._is_default(name, value):
                optional[name] = sent
        return [required, optional] if optional else [required]

    def select(self, task: Any, given: dict[str, Any]) -> list[Any]:
        """The values that the user chose as the id."""
        if self.function is None:
            return [self._as_sent(name, self._value(name, given)) for name in self.names or ()]
        first = (task,) if self._takes_task else ()
        if self._keywords is None:
            bound = inspect.BoundArguments(self._signature, dict(given))
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        else:
            args, kwargs = (), {name: self._value(name, given) for name in self._keywords}
        value = self.function(*first, *args, **kwargs)
        if value is None and not any(v is None for v in (*given.values(), *kwargs.values())):
            raise ConfigurationError(
                f"{self._where} returned None, which would make every call the same; "
                "return the id, or use () for one key."
            )
        # A tuple of several values gives the key that naming those parameters would.
        several = type(value) in (list, tuple) and len(value) > 1
        return [self._as_sent("", part) for part in (value if several else [value])]

    def _value(self, name: str, given: dict[str, Any]) -> Any:
        return given.get(name, self._defaults.get(name))

    def _is_default(self, name: str, value: Any) -> bool:
        if name not in self._defaults:
            return False
        default = self._defaults[name]
        if value is default or default is None:
            return value is default
        with suppress(NoStableForm):
            return canonical(default) == canonical(value)
        return False

    def _as_sent(self, name: str, value: Any) -> Any:
        """A model of the annotated class counts as the dict that Celery sends for it."""
        if isinstance(value, str):
            return LongText(value, "utf-8", "surrogatepass") if len(value) > LONG_TEXT else value
        if (
            type(value) is not int
            and is_model(value)
            and type(value) in self._annotations.get(name, ())
        ):
            with suppress(ValueError, NoStableForm):
                dumped = value.model_dump(mode="json")
                # Not where the dump masks a secret, or lists a set in this process's order.
                if value.model_validate(dumped) == value and not holds_set(value):
                    return dumped
        return value

    @cached_property
    def _annotations(self) -> dict[str, set[Any]]:
        with suppress(NameError, TypeError):
            hints = typing.get_type_hints(self._body)
            return {name: _sole_class(hint) for name, hint in hints.items()}
        return {}

    def _read_names(self, where: str, chosen: Any) -> tuple[str, ...]:
        names = [chosen] if isinstance(chosen, str) else chosen
        if not isinstance(names, (list, tuple)) or not all(isinstance(n, str) for n in names):
            raise ConfigurationError(
                f"{where} is {chosen!r}; give a parameter's name, a list of names, or a function."
            )
        names = [name.strip() for name in names]
        for name in names:
            # A name that only `**kwargs` could take may be a typo that would merge every call.
            if name not in self.parameters:
                known = ", ".join(self.parameters) or "none"
                raise ConfigurationError(
                    f"{where} names {name!r}, which is not a parameter; "
                    f"use one of the task's ({known}), or give a function."
                )
        return tuple(names)

    def _plan_function(self, where: str, signature: inspect.Signature) -> None:
        """Pass arguments by name where the function uses the task's names, else as to the body."""
        self._takes_task = takes_task(signature) and "self" not in self.parameters
        wanted = signature.replace(parameters=[*signature.parameters.values()][self._takes_task :])
        kinds = {p.kind for p in wanted.parameters.values()}
        named = [*self._required, *self._defaults]
        keywords = [n for n in named if n in wanted.parameters or Parameter.VAR_KEYWORD in kinds]
        # Only a function that takes no `*args` or `**kwargs` can do without the task's own.
        complete = len(named) == len(self.parameters) or kinds.isdisjoint(_VARIADIC)
        self._keywords: list[str] | None = None
        if complete and Parameter.VAR_POSITIONAL not in kinds and (keywords or not kinds):
            with suppress(TypeError):
                wanted.bind(**dict.fromkeys(keywords))
                self._keywords = keywords
                return
        fit = wanted.bind if len(named) == len(self.parameters) else wanted.bind_partial
        places = [p.name for p in wanted.parameters.values() if p.kind in _POSITIONAL]
        try:
            if any(n in named and self._positional[i : i + 1] != [n] for i, n in enumerate(places)):
                raise TypeError  # A name of the task's would be given another's value.
            fit(*self._positional, **{n: None for n in named if n not in self._positional})
        except TypeError:
            raise ConfigurationError(
                f"{where} takes {signature}, which the task's arguments do not fit; "
                f"give it the task's parameters ({', '.join(self.parameters)}) or some of them, "
                "after `self` if it needs the task."
            ) from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except ValueError:  # A built-in, such as `str`.
        return inspect.signature(lambda *args: None)


def takes_task(signature: inspect.Signature) -> bool:
    """An option written as a method is given the task; any other function is not."""
    return next(iter(signature.parameters), None) == "self"


def _sole_class(hint: Any) -> set[Any]:
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    classes = {c for c in (typing.get_args(hint) if union else [hint]) if isinstance(c, type)}
    classes.discard(type(None))
    return classes if len(classes) == 1 else set()
