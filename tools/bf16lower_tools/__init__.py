"""The `bf16-opt` command. Private to bf16lower."""
