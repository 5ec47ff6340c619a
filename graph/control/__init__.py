"""Structured control flow: `If` and `While`, and raising them from a file's tail calls."""
