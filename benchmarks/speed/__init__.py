"""Time on this machine, beside the rivals."""
