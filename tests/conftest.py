import os

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")


@pytest.fixture
def quick_compiles():
    """Skip LLVM's optimizations, which cost small programs more than they save. XLA's still run."""
    import jax  # Only after the device count is set.

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
