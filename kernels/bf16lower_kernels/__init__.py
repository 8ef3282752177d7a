"""The numerics, each written once as a JAX function. Private to bf16lower."""
