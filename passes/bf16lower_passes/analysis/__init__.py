"""Facts about values and ops. Nothing here edits a module."""
