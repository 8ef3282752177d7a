"""The decorator, and how each call reaches a jit or the check."""
