"""The passes that decide which values have 16 bits, and how they are rounded."""
