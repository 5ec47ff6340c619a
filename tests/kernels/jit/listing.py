"""The assembly language of the kernels, for any processor."""

from unittest.mock import patch

import opulate
from opulate.kernels.jit import compiler, target
from support.sketch import INTEGER_KINDS, integer_product, sketch


def listing_for(processor, kinds=INTEGER_KINDS):
    listings = []

    def assemble(kernel, arguments, target):
        listings.append(compiler.assembly(kernel, arguments, target))
        return compiler.Code(0)

    with (
        patch.object(target, "_target", lambda name: processor),
        patch.object(compiler, "load", assemble),
    ):
        for kind in kinds:
            for seed in range(8 if kind is integer_product else 1):
                opulate.Session(sketch(kind, seed)[0], "jit")
    return "\n".join(listings)
