"""Shape inference and constant folding."""
