"""`OperatorFunction`: a kernel or a shape rule, whose signature specifies its inputs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from opulate.base.errors import ModelError, PluginError
from opulate.registry.site import Site
from opulate.registry.table import BUILT_IN, owner_of
from opulate.schema.dtypes import Array

_Kind = inspect.Parameter
_KEYWORDS = ("site", "out", "replaced")

NOTHING_REPLACED = "it calls `replaced`, but nothing else is registered in its place"


class OperatorFunction:
    """`function(params, *inputs)`, which may also ask for keywords: `site`, `out`, `replaced`.

    `leading` names what comes before the inputs.
    """

    role = ""
    """What to call it in a message, if not what it is registered as."""

    def __init__(self, function: Callable[..., Any], leading: Sequence[str] = ("params",)) -> None:
        self.function, self.leading = function, leading
        self.find_replaced: Callable[[], OperatorFunction | None] = lambda: None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self._parameters if p.kind is _Kind.KEYWORD_ONLY)

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        positional = [p for p in self._parameters if p.kind < _Kind.KEYWORD_ONLY]
        # A lone *args takes the parameter object as well as the inputs.
        rest = [p for p in positional[: len(self.leading)] if p.kind is _Kind.VAR_POSITIONAL]
        return rest or positional[len(self.leading) :]

    @cached_property
    def _arity(self) -> tuple[int, float]:
        named = [p for p in self._inputs if p.kind is not _Kind.VAR_POSITIONAL]
        most = len(named) if len(named) == len(self._inputs) else float("inf")
        return sum(p.default is p.empty for p in named), most

    def describe_inputs(self) -> str:
        """Such as "x, weight, bias?" or "first, others..."."""
        return ", ".join(
            p.name + ("..." if p.kind is _Kind.VAR_POSITIONAL else "?" * (p.default is not p.empty))
            for p in self._inputs
        )

    def check_input_count(self, count: int) -> None:
        least, most = self._arity
        if least <= count <= most:
            return
        message = f"expected the inputs ({self.describe_inputs()}), found {count}"
        first = [p.name for p in self._parameters[: len(self.leading)]]
        if count > most and first != list(self.leading):
            wanted = ", ".join(self.leading)
            message += f"; {describe(self.function)} must take ({wanted}) before the inputs"
        elif strays := [p.name for p in self._inputs[count:] if p.name in _KEYWORDS]:
            message += f"; {strays[0]} is keyword-only, so put a * before it"
        raise ModelError(message)

    def __call__(self, site: Site, inputs: Sequence[Any], out: Array | None = None) -> Any:
        if not self._keywords:
            return self.function(site.params, *inputs)

        def replaced(params: Any, *inputs: Any) -> Any:
            if (other := self.find_replaced()) is None:
                raise PluginError(NOTHING_REPLACED)
            return other(replace(site, params=params), inputs)

        offered = {"site": site, "out": out, "replaced": replaced}
        keywords = {name: value for name, value in offered.items() if name in self._keywords}
        return self.function(site.params, *inputs, **keywords)


def describe(function: Callable[..., Any]) -> str:
    """Such as "roll(params, x)"."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return f"{getattr(function, '__name__', 'the function')}{inspect.Signature(bare)}"


def check_signature(
    function: object, role: str, leading: Sequence[str], keywords: Sequence[str] = ()
) -> None:
    """Refuse a plugin's function that could never be called. "*inputs" may end `leading`."""
    form = f"({', '.join(leading)})"
    if not callable(function):
        raise PluginError(f"the {role} must be a function of {form}, not {function!r}")
    if owner_of(function) == BUILT_IN:
        return
    try:
        signature = inspect.signature(function)
    except ValueError:  # written in C
        return
    parameters = signature.parameters.values()
    bind = signature.bind_partial if leading[-1].startswith("*") else signature.bind
    required = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    if strays := [name for name in required if name not in keywords]:
        raise PluginError(
            f"{describe(function)} asks for the keyword {strays[0]!r}, but the {role} is offered "
            f"only {', '.join(keywords) or 'none'}; attributes are fields of `params`"
        )
    names = list(signature.parameters)
    with suppress(TypeError):
        bind(*[name for name in leading if name[0] != "*"], **dict.fromkeys(required))
        if "params" not in names[1:]:
            return
    raise PluginError(f"the {role} must take {form}, found {describe(function)}")


def with_replaced(
    function: Callable[..., Any], find: Callable[[], Callable[..., Any] | None]
) -> Callable[..., Any]:
    """`function`, given the one that it replaced if it has the keyword `replaced`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount] if code else ()
    if "replaced" not in keywords:
        return function

    def replaced(*arguments: Any) -> Any:
        if (other := find()) is None:
            raise PluginError(NOTHING_REPLACED)
        return other(*arguments)

    return functools.wraps(function)(lambda *arguments: function(*arguments, replaced=replaced))
