"""The bytes of a constant, and the codecs that compress them."""
