"""Models with control flow, in the form that converters write."""

import numpy as np

from opulate.graph import Model, Node, Subgraph, Tensor


class Function:
    """A subgraph under construction."""

    def __init__(self, name, *inputs):
        self.graph = Subgraph(name, list(inputs))

    def add(self, op, *inputs, **attrs):
        operands = [x if isinstance(x, Tensor) else Tensor.constant(x) for x in inputs]
        name = f"{self.graph.name}_{len(self.graph.nodes)}"
        self.graph.nodes.append(Node(op, operands, [Tensor(name)], attrs, name=name))
        self.graph.outputs = list(self.graph.nodes[-1].outputs)
        return self.graph.outputs[0]

    def bind(self, index, *arguments):
        return self.add("PartialFusion", *arguments, sub_graph_index=index)


def model_of(outputs, *functions):
    model = Model(outputs=outputs)
    model.subgraphs = [function.graph for function in functions]
    return model


def counting_loop(start, step, finish):
    """`state = start(f); for i in range(n): state = step(f, i, state); finish(f, state)`."""
    n = Tensor("n", (), np.int32)
    main = Function("main", n)
    main.add("Call", main.bind(1, n, 0, start(main)))

    n, i, state = Tensor(), Tensor(), Tensor()
    cond = Function("cond", n, i, state)
    goes_on = cond.add("Less", i, n)
    cond.add("Call", cond.add("Switch", goes_on, cond.bind(2, n, i, state), cond.bind(3, state)))

    n, i, state = Tensor(), Tensor(), Tensor()
    body = Function("body", n, i, state)
    body.add("Call", body.bind(1, n, body.add("AddFusion", i, 1), step(body, i, state)))

    state = Tensor()
    after = Function("after", state)
    return model_of([finish(after, state)], main, cond, body, after)
