"""The reference and the judge, for the decorator's check, `compare`, `tune` and `bf16-opt`."""
