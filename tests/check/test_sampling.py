"""The reference, NumPy and the device all take the same elements of a large result."""

import ctypes
import time

import jax.numpy as jnp
import numpy as np
import pytest

from bf16lower import precision_lower
from bf16lower._check import sampling
from bf16lower._check.devices import Devices
from bf16lower._check.sampling import Sampling
from bf16lower_kernels.probes import sample
from support import ALL, normal

pytestmark = pytest.mark.checked


def digest_of(x, most=2**10):
    return Sampling({0: x.shape}, most, Devices(list(x.devices()))).digests([x])[0]


@pytest.mark.parametrize("shape", [(2**16 + 1,), (300, 77), (5, 9000), (7, 33, 3, 129)])
@pytest.mark.parametrize("most", [2**10, 2**14])
def test_numpy_takes_what_the_device_does_and_compiles_nothing(shape, most, compiles):
    x = normal(*shape)
    want = np.asarray(sample(x, most))
    compiles.clear()
    np.testing.assert_array_equal(digest_of(x, most).sample, want)
    assert not compiles


def test_what_is_not_finite_is_counted_outside_the_sample_too():
    x = normal(300, 77).at[5, :3].set(jnp.nan).at[200, 0].set(-jnp.inf)
    assert digest_of(x).non_finite == (3, 1)
    assert digest_of(jnp.full((300, 77), 3e38)).non_finite == (0, 0)


def test_a_result_can_be_donated_once_it_is_sampled():
    step = precision_lower(lambda x: x + x @ x[:64] / 99, ALL, donate_argnums=0)
    first = step(normal(2**16, 64))
    address = first.unsafe_buffer_pointer()
    assert step(first).unsafe_buffer_pointer() == address


# Few places are a small constant, more are one that JAX would hoist, and most are computed.
@pytest.mark.parametrize("width", [2**14, 2**9, 2**4])
def test_a_result_of_any_shape_is_checked(width):
    w, x = normal(16, width), normal(2**22 // width, 16)
    lowered = precision_lower(lambda w, x: x @ w, ALL)
    lowered(w, x)
    assert "of the allowed error" in lowered.report(w, x).check


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc")
def test_what_a_long_compile_has_freed_goes_back_to_the_system():
    def resident():
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[1]) * 4096

    with sampling.returning_memory():
        pieces = [b"1" * (2**15 + n % 2) for n in range(2**12)]
        del pieces[:-1]  # The last keeps the heap from shrinking.
        time.sleep(0.3)
        held = resident()
    assert held - resident() > 2**26
