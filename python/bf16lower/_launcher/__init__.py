"""`python -m bf16lower`: run a program that nobody edits, with its jits lowered."""
