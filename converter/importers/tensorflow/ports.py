"""A frozen graph's inputs and outputs, which the file does not list."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from opulate.base.errors import InputError, located
from opulate.converter.importers.tensorflow.file import FrozenGraph, Node, Ref
from opulate.converter.importers.tensorflow.frames import SWITCHES, Frames
from opulate.graph import Tensor
from opulate.schema.dtypes import BOOL, FLOAT32, INT32, OBJECT, UNRANKED, DType, Shape

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_NO_RESULTS = (*PLACEHOLDERS, "PlaceholderWithDefault", "Const", "NoOp", "Assert", "NextIteration")
_ON_IMAGES = """Conv2D DepthwiseConv2dNative MaxPool AvgPool FusedBatchNorm FusedBatchNormV3 LRN
    ResizeBilinear ResizeNearestNeighbor ResizeBicubic DepthToSpace SpaceToDepth CropAndResize"""
_RANKS = {(op, 0): 4 for op in _ON_IMAGES.split()}
_RANKS |= {("Conv2DBackpropInput", 2): 4, ("Conv3D", 0): 5, ("MatMul", 0): 2}
"""By operator and the input's position."""
_KEEP_RANK = frozenset(
    """Identity Cast Add AddV2 Sub Mul RealDiv Div Maximum Minimum BiasAdd Relu Relu6 Tanh Sigmoid
    Pad PadV2 MirrorPad ConcatV2 Transpose ReverseV2 Slice SpaceToBatchND""".split()  # noqa: SIM905
)
_TESTS = ("Equal", "Less", "Greater", "Logical", "Is", "NotEqual")


def outputs_of(graph: FrozenGraph, names: Sequence[str]) -> list[Ref]:
    """The outputs named, or else every output of the nodes that nothing reads."""
    if names:
        return _named(graph, names)
    nodes, frames = graph.nodes.values(), Frames(graph)
    read = {name for node in nodes for name in (*(x.node for x in node.inputs), *node.after)}
    last = [node for node in nodes if node.name not in read and node.op not in _NO_RESULTS]
    return [y for node in last if not frames.is_enclosed(node.name) for y in graph.results_of(node)]


def inputs_of(
    graph: FrozenGraph, names: Sequence[str], outputs: Sequence[str]
) -> dict[Ref, Tensor]:
    """The inputs named, then the Placeholders. A graph that is cut keeps only those it needs."""
    refs = _named(graph, names)
    needed = _upstream(graph, refs, outputs_of(graph, outputs)) if names or outputs else graph.nodes
    ports = {ref: _port(graph, ref) for ref in refs}
    has_plain = names or any(node.op in PLACEHOLDERS for node in graph.nodes.values())
    kinds = PLACEHOLDERS if has_plain else ("PlaceholderWithDefault",)
    readers = {ref.node for node in graph.nodes.values() for ref in node.inputs}
    for name, node in graph.nodes.items():
        if node.op in kinds and name in needed:
            port = _port(graph, Ref(name))
            # Freezing leaves the variables' handles, and a loop's results that nothing needs.
            is_left_over = port.dtype == OBJECT or name.startswith("unused_control_flow_input")
            if name in readers or not is_left_over:
                ports.setdefault(Ref(name), port)
    return ports


def nodes_between(graph: FrozenGraph, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> list[Node]:
    """The nodes that compute something once in every run, in the order of the file."""
    needed, frames = _upstream(graph, inputs, outputs), Frames(graph)
    nodes = [node for name, node in graph.nodes.items() if name in needed and node.inputs]
    is_flow = ("Switch", "SwitchN", "Enter", "Merge", "NextIteration", "LoopCond")
    return [n for n in nodes if not n.op.endswith(is_flow) and not frames.is_enclosed(n.name)]


def _upstream(graph: FrozenGraph, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> set[str]:
    needed, pending = set(), list(outputs)
    while pending:
        if (ref := pending.pop()) not in inputs and ref.node not in needed:
            needed.add(ref.node)
            pending += graph[ref.node].inputs
    return needed


def _named(graph: FrozenGraph, names: Sequence[str]) -> list[Ref]:
    refs = list(map(graph.ref, names))
    if unknown := [ref.node for ref in refs if ref.node not in graph.nodes]:
        raise InputError(f"the graph has no node {unknown[0]!r}")
    return refs


def _port(graph: FrozenGraph, ref: Ref) -> Tensor:
    node = graph[ref.node]
    with located(f"input {str(ref)!r}"):
        dtype, shape = _declared_type(node, ref.port), _declared_shape(node, ref.port)
    # Before 1.2 an empty shape meant any, and freezing dropped the version that would tell.
    if shape in ((), UNRANKED) and (rank := _rank_in_use(graph, ref)) is not None:
        shape = (-1,) * rank
    return Tensor("", shape, dtype)


def _declared_type(node: Node, port: int) -> DType:
    if node.op.startswith(_TESTS):
        return BOOL
    if node.op == "DecodeWav":
        return INT32 if port else FLOAT32
    keys = ("dtype", "out_type", "output_type", "output_types", "component_types", "DstT")
    for key in (*keys, "Tparams", "T"):
        found = node.attrs.get(key)
        found = found[port] if isinstance(found, tuple) and port < len(found) else found
        if hasattr(found, "itemsize"):
            return found  # type: ignore[return-value]
    raise InputError("the graph does not say what type it has; cut it at another node")


def _declared_shape(node: Node, port: int) -> Shape:
    if node.op == "DecodeWav":  # the samples, and their rate
        return (
            ()
            if port
            else tuple(node.attrs.get(f"desired_{x}", -1) for x in ("samples", "channels"))
        )
    listed = node.attrs.get("output_shapes") or node.attrs.get("_output_shapes")
    shapes = [node.attrs.get("shape")] * node.op.startswith("Placeholder")
    shapes += listed[port : port + 1] if isinstance(listed, tuple) else ()
    is_shape = [isinstance(s, tuple) and all(type(n) is int and n >= -1 for n in s) for s in shapes]
    return shapes[is_shape.index(True)] if any(is_shape) else UNRANKED  # type: ignore[return-value]


def _rank_in_use(graph: FrozenGraph, ref: Ref) -> int | None:
    """The rank that the first layer to need one needs. A condition is a scalar."""
    readers: dict[Ref, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes.values():
        for position, read in enumerate(node.inputs):
            readers[read].append((node, position))
    pending = [(ref, 0)]
    while pending:
        read, added = pending.pop(0)
        for node, position in readers.pop(read, ()):
            if node.op in SWITCHES and position == 1:
                return 0
            if (node.op, position) in _RANKS:
                return max(_RANKS[node.op, position] - added, 0)
            others = [graph.nodes.get(x.node) for x in node.inputs if x != read]
            is_alone = all(other and other.op in ("Const", "Identity") for other in others)
            if node.op == "ExpandDims" or (node.op in _KEEP_RANK and is_alone):
                pending.append((Ref(node.name), added + (node.op == "ExpandDims")))
    return None
