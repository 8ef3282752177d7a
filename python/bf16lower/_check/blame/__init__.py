"""Once a result is wrong: what is to blame, and what mends it."""
