"""Temporary memory, and what a budget costs."""
