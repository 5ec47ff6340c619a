"""A model's description in C. The functions that all models share are in opulate.c."""

from __future__ import annotations

from collections.abc import Iterable

from opulate.app.plan import AppPlan, Port
from opulate.app.spelling import c_string, indented, template
from opulate.schema.dtypes import Shape


def sources(plan: AppPlan) -> dict[str, str]:
    prefix = plan.name.upper()

    def positions(ports: Iterable[Port], role: str) -> str:
        return indented(
            f"{prefix}_{role}_{x.identifier.upper()}, /* {x.recorded.dtype}{list(x.shape)} */"
            for x in ports
        )

    states = (
        f"{{{s.input}, {s.output}, {_shape(s.first.shape)}, {s.first.nbytes}}}," for s in plan.state
    )
    values = {
        "name": plan.name,
        "prefix": prefix,
        "input_positions": positions(plan.inputs, "IN"),
        "output_positions": positions(plan.outputs, "OUT"),
        "inputs": indented(map(_port, plan.inputs)),
        "outputs": indented(map(_port, plan.outputs)),
        "state": indented(states),
        "state_count": len(plan.state),
        "threads": plan.threads,
        "float16": str(plan.float16).lower(),
        "reloads": str(plan.reloads).lower(),
        "test_runs": plan.test_runs,
        "labels": indented(f"{c_string(label)}," for label in plan.model.labels),
        "label_count": len(plan.model.labels),
    }
    shared = {file: template(file) for file in ("opulate.h", "opulate.c")}
    own = {f"{plan.name}_model.{kind}": template(f"model.{kind}.in", **values) for kind in "hc"}
    return shared | own


def _shape(shape: Shape) -> str:
    return f"{{{len(shape)}, {{{', '.join(map(str, shape or [0]))}}}}}"


def _port(port: Port) -> str:
    kind = f"OH_AI_DATATYPE_NUMBERTYPE_{port.recorded.dtype.name.upper()}"
    shapes = f"{_shape(port.shape)}, {_shape(port.recorded.shape)}"
    return f"{{{c_string(port.name)}, {port.position}, {kind}, {shapes}, {port.allowed:.3g}}},"
