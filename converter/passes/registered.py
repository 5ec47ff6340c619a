"""Rewrites that others write: `reg_pass` for every conversion, and `rewrite` for one model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from opulate.base.errors import InputError, KernelError, ModelError, PluginError
from opulate.converter import emit
from opulate.converter.hints import proven_hints
from opulate.converter.passes.editor import Editor, Replacement, Rule, editors
from opulate.graph import Model, Node, Tensor
from opulate.graph.edit.emit import real_type
from opulate.graph.tensor import has_scale
from opulate.registry.dispatch import blame
from opulate.registry.plugins import import_installed
from opulate.registry.primitive import SCHEMA_VERSION, check_op_name
from opulate.registry.signature import check_signature
from opulate.registry.table import Table, owner_of
from opulate.schema.dtypes import UNRANKED

F = TypeVar("F", bound=Callable[..., Any])

PASSES: Table[object, Rule] = Table("pass")


def reg_pass(*ops: str) -> Callable[[F], F]:
    """Register `rule(editor, node)` for `convert` and `optimize` to offer the nodes of `ops`.

    It returns tensors to take the place of the node's outputs, or None to leave it alone.
    """
    check_op_names("reg_pass", ops)

    def register(rule: F) -> F:
        checked = held_to_outputs(rule, "pass")

        def on_ops(editor: Editor, node: Node) -> Replacement:
            return checked(editor, node) if node.op in ops else None

        PASSES.add((rule, ops), on_ops, source=rule, label=", ".join(ops))
        return rule

    return register


def registered_passes() -> Iterator[Rule]:
    import_installed()
    return (entry.value for entry in list(PASSES.entries.values()))


def rewrite(model: Model, rule: Callable[[Editor, Node], Replacement]) -> Model:
    """A copy of `model` in which `rule(editor, node)` has been offered each node, in order.

    It returns tensors to take the place of the node's outputs, or None to leave it alone. Nodes
    that then have no reader are removed.
    """
    if not isinstance(model, Model):
        raise InputError(f"expected a Model, as load returns it; found {type(model).__name__}")
    checked = held_to_outputs(rule, "rewrite")
    model.validate()
    result = model.copy()
    with proven_hints(result) as inference:
        for editor in editors(result, inference):
            editor.sweep(checked)
    result.validate()
    return result


def check_op_names(decorator: str, ops: tuple[str, ...]) -> None:
    if not ops or not all(isinstance(op, str) for op in ops):
        raise PluginError(f"{decorator} takes operator names, as in @{decorator}('MulFusion')")
    try:
        for op in ops:
            check_op_name(op, SCHEMA_VERSION)
    except ModelError as error:
        raise PluginError(str(error)) from None


def held_to_outputs(rule: Callable[..., Any], role: str) -> Rule:
    """`rule`, whose errors name it, and whose results must fit the outputs that they replace."""
    check_signature(rule, role, ["editor", "node"])
    owner = owner_of(rule)

    def checked(editor: Editor, node: Node) -> Replacement:
        try:
            returned = rule(editor, node)
            if returned is None:
                return None
            results = list(returned) if isinstance(returned, list | tuple) else [returned]
            if len(results) != len(node.outputs) or not all(isinstance(y, Tensor) for y in results):
                raise KernelError(
                    f"it must return a tensor for each of the {len(node.outputs)} outputs, "
                    f"or None; found {returned!r}"
                )
            if results == node.outputs:
                return None
            return [_fitted(editor, *pair) for pair in zip(node.outputs, results, strict=True)]
        except Exception as error:
            raise blame(editor.inference.site(node), owner, role, error)  # noqa: B904

    return checked


def _fitted(editor: Editor, old: Tensor, new: Tensor) -> Tensor:
    has_shapes = UNRANKED not in (old.shape, new.shape)
    differs = has_shapes and (
        old.ndim != new.ndim
        or any(a != b and -1 not in (a, b) for a, b in zip(old.shape, new.shape, strict=True))
    )
    if (differs or real_type(old) != real_type(new)) and old not in editor.inference.guessed:
        raise KernelError(f"it returned {new!r} in place of {old!r}")
    if new is old or any(old in node.inputs for node in editor._added):
        raise KernelError(f"it uses {old}, which it is to replace; `editor.redo` computes it anew")
    if has_scale(old) and new.dtype.kind == "f":
        return emit.quantize(new, old.quant[0], old.dtype)
    return new if editor.can_replace(old, new) else emit.copy(new)
