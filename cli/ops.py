"""`opulate ops`."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

import click
import pydantic

from opulate.base.errors import InputError
from opulate.cli.console import json_option, print_json, print_table, say
from opulate.registry.dispatch import find_kernel, inherited
from opulate.registry.plugins import plugin_failures
from opulate.registry.populate import parameter_class
from opulate.registry.primitive import CUSTOM_PREFIX, SCHEMA_VERSION
from opulate.registry.register import (
    NUMPY,
    POPULATORS,
    PREPARES,
    PROVIDERS,
    SHAPE_RULES,
    ParameterClass,
)
from opulate.registry.table import BUILT_IN


@click.command()
@click.argument("names", metavar="[OPERATOR]...", nargs=-1)
@click.option("--schema", is_flag=True, help="Print only the JSON Schema of the parameters.")
@json_option
def command(names: Sequence[str], schema: bool, as_json: bool) -> None:
    """List operators, and who supplies each part of them.

    An OPERATOR is a name or a part of one. Its JSON Schema is shown if only one matches.
    """
    failures = list(map(str, plugin_failures()))
    known = sorted(op for op, version in POPULATORS.entries if version == SCHEMA_VERSION)
    chosen = list(dict.fromkeys(op for name in names for op in _matching(name, known))) or known
    if schema:
        schemas = {op: _schema(op) for op in chosen}
        print_json(schemas[chosen[0]] if len(chosen) == 1 else schemas)
    elif as_json:
        operators = [_describe(op) | {"schema": _schema(op)} for op in chosen]
        print_json({"operators": operators, "providers": _providers(), "failed_plugins": failures})
    else:
        headers = ("Operator", "Inputs", "Populator", "Shape rule", "Kernels")
        print_table(headers, [_row(_describe(op)) for op in chosen])
        say()
        if len(chosen) == 1:
            print_json(_schema(chosen[0]))
        else:
            rows = [(p["name"], p["owner"], p["unavailable"] or "ready") for p in _providers()]
            print_table(("Provider", "From", "State"), rows)


def _matching(name: str, known: Sequence[str]) -> list[str]:
    word = name.casefold()
    exact = [op for op in known if word in (op.casefold(), op.removeprefix(CUSTOM_PREFIX).lower())]
    if found := exact or [op for op in known if word in op.casefold()]:
        return found
    hint = "".join(f"; did you mean {op!r}?" for op in difflib.get_close_matches(name, known, 1))
    raise InputError(f"there is no operator {name!r}{hint}")


def _class_of(op: str) -> ParameterClass | None:
    return parameter_class(POPULATORS.entries[op, SCHEMA_VERSION].value)


def _schema(op: str) -> dict[str, Any] | None:
    cls = _class_of(op)
    try:
        return cls.model_json_schema() if cls else None
    except pydantic.PydanticUserError:  # a plugin's field of a type that JSON lacks
        return None


def _describe(op: str) -> dict[str, Any]:
    cls = _class_of(op)
    rule = inherited(cls, SHAPE_RULES.get) if cls else None
    kernel = find_kernel(cls) if cls else None
    return {
        "op": op,
        "parameters": cls.__name__ if cls else None,
        "inputs": kernel.value.function.describe_inputs() if kernel else None,
        "populator": POPULATORS.entries[op, SCHEMA_VERSION].owner,
        "shape_rule": rule.owner if rule else None,
        "kernels": _suppliers(cls) if cls else {},
        "why_no_kernel": cls.why_no_kernel if cls and not kernel else None,
    }


def _suppliers(cls: ParameterClass) -> dict[str, str]:
    """For each provider that can run `cls`, who last registered a way to."""
    owners = {}
    for provider in PROVIDERS.entries:
        prepare = inherited(cls, lambda base: PREPARES.get((base, provider)))  # noqa: B023
        entries = [prepare, find_kernel(cls, provider), find_kernel(cls, provider, quantized=True)]
        if found := [entry for entry in entries if entry]:
            owners[provider] = max(found, key=lambda e: (e.owner != BUILT_IN, e.serial)).owner
    return dict(sorted(owners.items(), key=lambda item: item[0] != NUMPY))


def _providers() -> list[dict[str, Any]]:
    return [
        {"name": name, "owner": entry.owner, "unavailable": entry.value.why_unavailable()}
        for name, entry in PROVIDERS.entries.items()
    ]


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    kernels = [
        name + f" ({owner})" * (owner != BUILT_IN) for name, owner in entry["kernels"].items()
    ]
    absent = "none" if entry["parameters"] else "unknown: annotate the populator's return type"
    return (
        entry["op"],
        entry["inputs"] or "",
        entry["populator"],
        entry["shape_rule"] or "",
        ", ".join(kernels) or absent,
    )
