"""Casts, losses and loss scaling that users call themselves."""
