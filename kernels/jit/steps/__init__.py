"""Prepare steps: which generated kernels run each operator, and with what arguments."""
