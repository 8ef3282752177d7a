"""Run each from the root of a checkout, as in `python -m benchmarks.speed.attention`."""
