"""Models in memory: load, check, build, edit and save them."""

from opulate.graph.builder import Builder
from opulate.graph.edit import tracing  # noqa: F401 (it lets the registry follow lowerings)
from opulate.graph.model import Model, load
from opulate.graph.node import Node
from opulate.graph.structure import Subgraph
from opulate.graph.tensor import Tensor
from opulate.graph.weights.storage import QuantParam

__all__ = ["Builder", "Model", "Node", "QuantParam", "Subgraph", "Tensor", "load"]
