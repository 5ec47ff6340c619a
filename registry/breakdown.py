"""How a provider says that it is installed but does not work.

`backend="auto"` then warns, and goes on without it.
"""

from opulate.base.errors import KernelError


class Broken(str):
    """A reason from `why_unavailable` that the user would not expect."""


class Breakdown(KernelError):
    """Raised while planning, by the provider named `provider`."""

    provider = ""
