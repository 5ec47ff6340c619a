"""How MindSpore Lite 2.3.0 for ARM64 computes a node with float16 enabled."""
