import pytest

from bf16lower_kernels.native.instructions import Cpu
from bf16lower_passes.rewrites import native


@pytest.fixture
def any_cpu_gains(monkeypatch):
    """The tests are of results, which do not depend on how fast this CPU's family is."""
    monkeypatch.setattr(Cpu, "speed", lambda *_: 2.0)
    monkeypatch.setattr(Cpu, "has_matrix_unit", False)
    native._of_this_cpu.cache_clear()
    yield
    native._of_this_cpu.cache_clear()
