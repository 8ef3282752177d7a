"""The index of a module, its editor, and what each op is."""
