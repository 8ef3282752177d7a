"""The marked jits that stand for a function: bare, with tags, and with a rounding key."""
