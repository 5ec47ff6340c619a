"""The decorators through which built-in operators and plugins register alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypeVar

from opulate.base.errors import ModelError, PluginError
from opulate.registry.deferred import import_deferred
from opulate.registry.parameter import OpParameter
from opulate.registry.primitive import SCHEMA_VERSION, V0, Primitive, check_op_name
from opulate.registry.signature import OperatorFunction, check_signature, with_replaced
from opulate.registry.site import Site, Step
from opulate.registry.table import BUILT_IN, Table, owner_of

F = TypeVar("F", bound=Callable[..., Any])
V = TypeVar("V")

OLDER_SCHEMA = "V0"
"""The topic under which the populators of that schema are deferred."""

_OPERATOR = ("params", "*inputs")

NUMPY = "numpy"
"""The provider whose kernels define the results, and which every other falls back on."""

ParameterClass: TypeAlias = type[OpParameter]
Populator: TypeAlias = Callable[[Primitive], OpParameter]
Prepare: TypeAlias = Callable[[Any, Site], Step | Callable[..., Any]]


@dataclass(frozen=True)
class Kernel:
    function: OperatorFunction
    declines: Callable[[Any, Site], str | None] | None


@dataclass(frozen=True)
class Provider:
    """A source of kernels, chosen by `Session(backend=name)`."""

    name: str
    is_default: bool = False
    """Whether `backend="auto"` uses it."""
    why_unavailable: Callable[[], str | None] = lambda: None
    is_compiler: ClassVar[bool] = False
    """Whether its steps become launches, which serve every size. Others are prepared for each."""


POPULATORS: Table[tuple[str, int], Populator | ParameterClass] = Table("populator")
SHAPE_RULES: Table[ParameterClass, OperatorFunction] = Table("shape rule")
KERNELS: Table[tuple[ParameterClass, str, bool], Kernel] = Table("kernel")
PREPARES: Table[tuple[ParameterClass, str], Prepare] = Table("prepare step")
PROVIDERS: Table[str, Provider] = Table("provider")


def reg_populate(
    *ops: str, version: int = SCHEMA_VERSION, override: bool = False
) -> Callable[[F], F]:
    """Register `populate(primitive) -> OpParameter` for primitive types or "Custom:TYPE" names.

    On an `OpParameter` class, derive the populator: each field takes the attribute of its name,
    and a field called `op` takes the primitive's type. `version=0` is the schema before MSL2.

    Here and in the other decorators, an override with a keyword-only `replaced` receives what it
    took the place of, to call with the same positional arguments.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise PluginError("reg_populate takes operator names, as in @reg_populate('Custom:Roll')")
    if version not in (V0, SCHEMA_VERSION):
        raise PluginError(f"the schema versions are {SCHEMA_VERSION} and {V0}, found {version!r}")
    for op in ops:
        try:
            check_op_name(op, version)
        except ModelError as error:
            raise PluginError(str(error)) from None

    def register(populator: F) -> F:
        if not isinstance(populator, type):
            check_signature(populator, "populator", ["primitive"], ["replaced"])
        elif not issubclass(populator, OpParameter):
            raise PluginError(f"{populator.__name__} must be a subclass of opulate.OpParameter")
        if version == V0 and owner_of(populator) != BUILT_IN:
            import_deferred(topic=OLDER_SCHEMA)
        for op in ops:
            POPULATORS.add((op, version), populator, source=populator, label=op, override=override)
        return populator

    return register


def reg_shape(*classes: ParameterClass, override: bool = False) -> Callable[[F], F]:
    """Register `rule(params, *input_specs)`, which returns a `TensorSpec` or a sequence of them.

    The rule is also where inputs are checked: it raises `ModelError` for what does not fit.
    A spec that it returns with a value makes that output a constant.
    """
    check_classes("reg_shape", classes)

    def register(rule: F) -> F:
        check_signature(rule, "shape rule", _OPERATOR, ["site", "replaced"])
        for cls in classes:
            entry = OperatorFunction(rule)
            entry.find_replaced = partial(find_replaced, SHAPE_RULES, cls.__mro__, entry)
            SHAPE_RULES.add(cls, entry, source=rule, label=cls.__name__, override=override)
        return rule

    return register


def reg_kernel(
    *classes: ParameterClass,
    provider: str = NUMPY,
    quantized: bool = False,
    declines: Callable[[Any, Site], str | None] | None = None,
    override: bool = False,
) -> Callable[[F], F]:
    """Register `kernel(params, *arrays)`, which returns an array or a sequence of them.

    The signature says how many inputs the operator takes. A keyword-only `site` receives the
    `Site`. A keyword-only `out` receives an array that the one result may be written to, or None.

    Quantised nodes run the kernel between dequantising and quantising, unless another is
    registered with `quantized=True`. A provider's `declines(params, site)` returns the reason to
    leave a node to numpy, or None.
    """
    check_classes("reg_kernel", classes)
    if declines and provider == NUMPY:
        raise PluginError("a numpy kernel is the last resort and cannot decline; name a provider")

    def register(kernel: F) -> F:
        check_signature(kernel, "kernel", _OPERATOR, ["site", "out", "replaced"])
        if declines:
            check_signature(declines, "declines function", ["params", "site"])
        for cls in classes:
            entry = Kernel(OperatorFunction(kernel), declines)
            keys = [(base, name, quantized) for name in (provider, NUMPY) for base in cls.__mro__]
            entry.function.find_replaced = partial(_replaced_kernel, keys, entry)
            label = f"{cls.__name__} on {provider}"
            KERNELS.add(keys[0], entry, source=kernel, label=label, override=override)
        _mention_provider(provider, kernel)
        return kernel

    return register


def reg_prepare(
    *classes: ParameterClass, provider: str = NUMPY, override: bool = False
) -> Callable[[F], F]:
    """Register `prepare(params, site)`, which runs once a node's shapes are known.

    It returns `run(*arrays)` to stand in for the kernel, or a `Step`; or it raises `Decline`.
    It is shown quantised sites too, and must decline those that it does not handle.
    """
    check_classes("reg_prepare", classes)

    def register(prepare: F) -> F:
        check_signature(prepare, "prepare step", ["params", "site"], ["replaced"])
        for cls in classes:
            keys = [(base, provider) for base in cls.__mro__]
            add_function(PREPARES, keys, prepare, f"{cls.__name__} on {provider}", override)
        _mention_provider(provider, prepare)
        return prepare

    return register


def reg_provider(provider: Provider, *, override: bool = False) -> None:
    """Describe a provider, before its kernels. One that kernels merely name needs no such call."""
    source = provider.why_unavailable
    PROVIDERS.add(provider.name, provider, source=source, label=provider.name, override=override)


def _mention_provider(name: str, source: object) -> None:
    if not PROVIDERS.get(name):
        PROVIDERS.add(name, Provider(name), source=source, label=name)


def check_classes(decorator: str, classes: Sequence[object]) -> None:
    if classes and all(isinstance(c, type) and issubclass(c, OpParameter) for c in classes):
        return
    is_bare = not classes or inspect.isfunction(classes[0])
    fault = "needs its argument" if is_bare else f"was given {', '.join(map(repr, classes))}"
    raise PluginError(
        f"{decorator} {fault}; expected subclasses of OpParameter, as in @{decorator}(MyParameter)"
    )


def add_function(
    table: Table[Any, Any],
    keys: Sequence[Hashable],
    function: Callable[..., Any],
    label: str,
    override: bool,
) -> None:
    """Register `function` under the first of `keys`. It may call what it replaces under any."""
    value: Any = with_replaced(function, lambda: find_replaced(table, keys, value))
    table.add(keys[0], value, source=function, label=label, override=override)


def find_replaced(table: Table[Any, V], keys: Sequence[Hashable], value: V) -> V | None:
    """What `value` took the place of: under its own key, or else the nearest of the later ones."""
    entries = (table.beneath(key, value) for key in keys)
    return next((entry.value for entry in entries if entry), None)


def _replaced_kernel(keys: Sequence[Hashable], kernel: Kernel) -> OperatorFunction | None:
    replaced = find_replaced(KERNELS, keys, kernel)
    return replaced.function if replaced else None
