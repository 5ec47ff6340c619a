"""The operations that importers and rewrites write with. Each adds to the active `Emitter`.

Every one folds constants, and returns its operand where it would change nothing. The other
modules here are whole layers that several source formats have, such as convolution and pooling.
"""

from opulate.converter.emit.arithmetic import *  # noqa: F403
from opulate.converter.emit.known import *  # noqa: F403
from opulate.converter.emit.shapes import *  # noqa: F403
