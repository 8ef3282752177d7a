import gc
import os

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Splitting a small module between threads costs an eighth more work, and the cores are all busy.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
gc.set_threshold(100_000)  # By default, tracing sets off a collection every few ops.


class PytreeTypes:
    def __contains__(self, kind):
        import jax

        return jax.tree_util.is_tree_node(kind)


def pytest_configure():
    """Flax 0.12.12 imports a private table that jax 0.12.2 has dropped. Lend it, to test NNX."""
    from jax._src import tree_util

    vars(tree_util).setdefault("_registry", PytreeTypes())


@pytest.fixture
def quick_compiles():
    """Skip LLVM's optimizations, which cost small programs more than they save. XLA's still run."""
    import jax  # Only after the device count is set.

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def compiles():
    """Gains an entry each time that XLA compiles."""
    import jax

    events = []

    def listen(event, *_, **__):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
