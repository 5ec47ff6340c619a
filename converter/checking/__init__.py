"""Whether two runs of a model agree, and where they part if not."""
