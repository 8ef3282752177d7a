"""The decorator: how a call reaches a marked `jax.jit`, with its rounding key."""
