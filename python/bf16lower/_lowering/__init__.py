"""Run the passes when JAX lowers a marked `jax.jit`, under whatever transforms it has met."""
