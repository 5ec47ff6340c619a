"""`listing`: a plan as text for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opulate.base.errors import printable
from opulate.kernels.common.buffers import Buffer, Pointer, Table
from opulate.kernels.common.views import View, is_open, pointer_to
from opulate.kernels.plan import (
    Chain,
    HostCall,
    If,
    Instruction,
    Launch,
    Operation,
    Parallel,
    Plan,
    While,
)


def listing(plan: Plan) -> str:
    lister = _Lister()
    ends = [", ".join(map(lister.view, views)) for views in (plan.inputs, plan.outputs)]
    body = list(lister.lines(plan.body, "  "))
    sizes = ", ".join(f"{name} = {number}" for name, number in plan.example.items())
    lines = [f"plan ({ends[0]}) -> ({ends[1]}) on {plan.threads} threads"]
    lines += [f"tuned for {sizes}"] * bool(sizes)
    lines += [f"guard {extent} {relation} 0" for extent, relation in plan.guards]
    lines += ["buffers", *(f"  {line}" for line in lister.buffers(plan)), "body", *body]
    return "\n".join(lines)


class _Lister:
    def __init__(self) -> None:
        self.names: dict[Buffer, str] = {}

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            self.names[buffer] = buffer.name or f"{buffer.kind[0]}_{len(self.names)}"
        return self.names[buffer]

    def pointer(self, pointer: Pointer) -> str:
        buffer, offset = pointer
        offset_text = f"+({offset})" if is_open(offset) else f"+{offset}" if offset else ""
        return self.name(buffer) + offset_text

    def view(self, view: View) -> str:
        return f"{self.pointer(pointer_to(view))}: {view.dtype}{list(view.shape)}"

    def buffers(self, plan: Plan) -> Iterator[str]:
        for buffer in dict.fromkeys([*plan.storage, *self.names]):
            sizes = plan.storage.get(buffer, [buffer.nbytes])
            size = f"max{tuple(sizes)}" if len(sizes) > 1 else sizes[0]
            line = f"{self.name(buffer)}: {buffer.kind}, {size} bytes"
            if isinstance(buffer.contents, Table):
                line += f", made from {list(buffer.contents.extents)}"
            yield line + (f", at {self.pointer(buffer.alias)}" if buffer.alias else "")

    def lines(self, body: Iterable[Instruction], indent: str) -> Iterator[str]:
        for instruction in body:
            for head, inner in self._clauses(instruction):
                yield indent + head
                yield from self.lines(inner, indent + "  ")

    def _clauses(self, x: Instruction) -> list[tuple[str, Iterable[Instruction]]]:
        if isinstance(x, Operation):
            nodes = " + ".join(f"{printable(site.op)} {site.name!r}" for site in x.sites)
            results = ", ".join(map(self.view, x.outputs))
            return [(f"{results} = {nodes} on {x.provider}" if results else "copy", x.body)]
        if isinstance(x, If):
            otherwise = [("else", x.otherwise)] if x.otherwise else []
            return [(f"if {self.pointer(pointer_to(x.condition))}", x.then), *otherwise]
        if isinstance(x, While) and x.condition is None:
            return [(f"for {x.counter.name} in range({x.count})", x.body)]
        if isinstance(x, While) and x.condition is not None:
            go_on = f"while {self.pointer(pointer_to(x.condition))}"
            return [(f"for {x.counter.name} = 0, 1, ..., test", x.test), (go_on, x.body)]
        if isinstance(x, Launch):
            window = " x ".join(str(dimension.end) for dimension in x.window)
            arguments = ", ".join(
                f"{name}={self.pointer(value) if isinstance(value, Pointer) else value}"
                for name, value in x.arguments.items()
            )
            return [(f"launch {type(x.kernel).__name__} over {window} ({arguments})", ())]
        if isinstance(x, HostCall):
            views = (view for view in x.buffers.inputs if isinstance(view, View))
            return [(f"host call ({', '.join(map(self.view, views))})", ())]
        assert isinstance(x, Chain | Parallel)
        return [("in parallel" if isinstance(x, Parallel) else "on one thread", x.body)]
