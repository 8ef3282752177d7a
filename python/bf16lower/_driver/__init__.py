"""The decorator: tracing, lowering through the passes, and calling."""
