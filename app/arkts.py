"""A model's class in ArkTS. What all models share is in Runner.ets."""

from __future__ import annotations

from collections.abc import Iterable

from opulate.app.plan import AppPlan, Port
from opulate.app.spelling import camel_case, ets_string, pascal_case, template


def sources(plan: AppPlan) -> dict[str, str]:
    name, picture, scores = pascal_case(plan.name), plan.picture, plan.scores
    methods = ""
    if picture:
        size = {"height": picture.shape[1], "width": picture.shape[2]}
        methods += template("picture.ets.in", name=name, field=_field(picture), **size)
    if picture and scores:
        methods += template("classify.ets.in", name=name, field=_field(scores))
    text = template(
        "model.ets.in",
        name=name,
        imports="import { image } from '@kit.ImageKit';\n" * bool(picture),
        file=f"opulate/{plan.name}",
        input_fields=_lines(f"{_field(x)}: opulate.Input<{_array(x)}>;" for x in plan.inputs),
        output_fields=_lines(f"{_field(y)}: opulate.Tensor<{_array(y)}>;" for y in plan.outputs),
        inputs=_lines(map(_port, plan.inputs), 4),
        outputs=_lines(map(_port, plan.outputs), 4),
        state=_lines(
            (
                f"{{ input: {s.input}, output: {s.output}, shape: {list(s.first.shape)}, "
                f"bytes: {s.first.nbytes} }},"
                for s in plan.state
            ),
            4,
        ),
        threads=plan.threads,
        precision="preferred_fp16" if plan.float16 else "enforce_fp32",
        reloads=str(plan.reloads).lower(),
        test_runs=plan.test_runs,
        labels=_lines((f"{ets_string(label)}," for label in plan.model.labels), 4),
        arguments=_lines(
            (
                f"opulate.feed(inputs.{_field(x)}.data, inputs.{_field(x)}.shape),"
                for x in plan.inputs
            ),
            6,
        ),
        results=_lines(
            (
                f"{_field(y)}: new opulate.Tensor(new {_array(y)}(found[{at}].data), "
                f"found[{at}].shape),"
                for at, y in enumerate(plan.outputs)
            ),
            6,
        ),
        methods=methods,
    )
    return {"Runner.ets": template("Runner.ets"), f"{name}Model.ets": text}


def _lines(lines: Iterable[str], indent: int = 2) -> str:
    return "".join(f"\n{' ' * indent}{line}" for line in lines)


def _field(port: Port) -> str:
    return camel_case(port.identifier)


def _array(port: Port) -> str:
    return f"{port.recorded.dtype.name.replace('bool', 'uint8').capitalize()}Array"


def _port(port: Port) -> str:
    return (
        f"{{ name: {ets_string(port.name)}, position: {port.position}, "
        f"type: '{port.recorded.dtype}', shape: {list(port.shape)}, "
        f"recorded: {list(port.recorded.shape)}, allowed: {port.allowed:.3g} }},"
    )
