"""Run a function as written and lowered, and measure the difference."""
