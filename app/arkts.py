"""A model's class in ArkTS. What all models share is in Runner.ets."""

from __future__ import annotations

from opulate.app.plan import AppPlan, Port
from opulate.app.spelling import camel_case, ets_string, indented, pascal_case, template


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
        input_fields=indented(
            (f"{_field(x)}: opulate.Input<{_array(x)}>;" for x in plan.inputs), 2
        ),
        output_fields=indented(
            (f"{_field(y)}: opulate.Tensor<{_array(y)}>;" for y in plan.outputs), 2
        ),
        inputs=indented(map(_port, plan.inputs)),
        outputs=indented(map(_port, plan.outputs)),
        state=indented(
            f"{{ input: {s.input}, output: {s.output}, shape: {list(s.first.shape)}, "
            f"bytes: {s.first.nbytes} }},"
            for s in plan.state
        ),
        threads=plan.threads,
        precision="preferred_fp16" if plan.float16 else "enforce_fp32",
        reloads=str(plan.reloads).lower(),
        test_runs=plan.test_runs,
        labels=indented(f"{ets_string(label)}," for label in plan.model.labels),
        arguments=indented(
            (
                f"opulate.feed(inputs.{_field(x)}.data, inputs.{_field(x)}.shape),"
                for x in plan.inputs
            ),
            6,
        ),
        results=indented(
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
