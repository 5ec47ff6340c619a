"""Adding nodes to a graph, and changing those that it has."""
