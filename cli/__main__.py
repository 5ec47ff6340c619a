"""`python -m opulate.cli`, for where the `opulate` script is not on the path."""

import sys

from opulate.cli import main

sys.exit(main())
