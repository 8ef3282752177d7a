"""The public cast, and the quality of its noise."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gfloat import RoundMode, round_ndarray
from gfloat.formats import format_info_bfloat16
from jax.sharding import NamedSharding

from bf16lower import precision_lower, stochastic_round
from support import BF16, f64, normal, same_bits

pytestmark = pytest.mark.optimized

COUNT = 2**16
HALFWAY = np.full(COUNT, 1 + 2**-8, np.float32)
SAMPLING_ERROR = 4.5 / COUNT**0.5


def from_bits(bits):
    return np.asarray(bits, np.uint32).view(np.float32)


def signs(rounded):
    return np.sign(f64(rounded) - HALFWAY.reshape(rounded.shape)).ravel()


def test_results_are_neighbours_and_exact_inputs_are_unchanged():
    x = from_bits(np.random.default_rng(0).integers(2**32, size=COUNT))
    x = x[np.isfinite(x)]
    low, high = (
        round_ndarray(format_info_bfloat16, f64(x), mode, sat=True)
        for mode in (RoundMode.TowardNegative, RoundMode.TowardPositive)
    )
    rounded = stochastic_round(x, 0)
    assert ((f64(rounded) == low) | (f64(rounded) == high)).all()
    assert same_bits(stochastic_round(np.asarray(rounded).astype(np.float32), 1), rounded)


def test_the_frequency_of_rounding_up_is_the_fraction():
    rng = np.random.default_rng(1)
    upper = (np.arange(512) << 7 | rng.integers(127, size=512))[np.arange(512) % 256 != 255]
    lower = rng.integers(2**16, size=len(upper))
    x = np.repeat(from_bits(upper << 16 | lower)[:, None], 4096, 1)
    went_up = np.asarray(stochastic_round(x, 5)).view(np.uint16) != upper[:, None]
    fraction = lower / 2**16
    deviations = (went_up.mean(1) - fraction) / np.sqrt(fraction * (1 - fraction) / 4096 + 1e-8)
    assert abs(deviations).max() < 4.5 and 0.85 < deviations.std() < 1.15


def test_errors_are_uncorrelated():
    def nudge(w):
        return w + 2**-8

    ones = jnp.ones(COUNT, BF16)
    steps = [signs(stochastic_round(HALFWAY, step)) for step in range(4)]
    sites = [signs(leaf) for leaf in stochastic_round([HALFWAY] * 3, 0)]
    seeds = [signs(precision_lower(nudge, seed=seed)(ones)) for seed in range(3)]
    shifted = [np.roll(steps[0], lag) for lag in (1, 2, 3, 16, 256, 4096)]
    correlations = np.corrcoef(steps + sites + seeds + shifted)
    assert abs(correlations - np.eye(len(correlations))).max() < SAMPLING_ERROR


def test_one_element_is_unbiased_over_steps():
    steps = jnp.arange(COUNT)
    over_time = signs(jax.vmap(stochastic_round, (None, 0))(HALFWAY[0], steps))
    assert abs(over_time.mean()) < SAMPLING_ERROR
    assert abs((over_time[1:] * over_time[:-1]).mean()) < SAMPLING_ERROR


def test_special_values():
    nans = [0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000]
    kept = [0x7F800000, 0xFF800000, 0, 0x80000000]
    finite = [0x7F7FFFFF, 0xFF7FFFFF, 0x7F7F0001, 1, 0x807FFFFF]
    x = np.repeat(from_bits(nans + kept + finite)[:, None], 1024, 1)
    rounded = np.asarray(stochastic_round(x, 0))
    assert np.isnan(f64(rounded[:5])).all() and np.isfinite(f64(rounded[9:])).all()
    assert (np.array(kept) >> 16 == rounded[5:9].view(np.uint16).T).all()


def test_the_compiler_keeps_the_rounding():
    widened = jax.jit(lambda x: stochastic_round(x, 0).astype(jnp.float32))(HALFWAY)
    assert set(np.unique(widened)) == {1, 1 + 2**-7}


def test_transforms():
    x = HALFWAY.reshape(2, -1)
    lanes = jax.vmap(lambda x: stochastic_round(x, 0))(x)
    assert not same_bits(lanes[0], lanes[1])
    assert (jax.grad(lambda x: 3 * stochastic_round(x, 0).astype("float32").sum())(x) == 3).all()
    _, scanned = jax.lax.scan(
        lambda _, step: (None, stochastic_round(x, step)), None, jnp.arange(2)
    )
    assert same_bits(scanned[1], stochastic_round(x, 1))


def test_trees_keep_their_other_leaves():
    tree = stochastic_round({"w": normal(4), "count": jnp.int32(3), "name": "a"}, jax.random.key(0))
    assert (tree["w"].dtype, tree["count"].dtype, tree["name"]) == (BF16, jnp.int32, "a")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharding_does_not_change_the_bits(kind):
    x, mesh = normal(16, 64), jax.make_mesh((4, 2), ("a", "b"), (kind, kind))
    sharded = jax.device_put(x, NamedSharding(mesh, jax.P("a", "b")))
    rounded = stochastic_round(sharded, 7)
    assert same_bits(rounded, stochastic_round(x, 7)) and rounded.sharding == sharded.sharding


@pytest.mark.parametrize("shape", [(2**17, 2**16), (2**33,)])
def test_huge_arrays_compile_with_no_noise_tensor(shape):
    compiled = jax.jit(stochastic_round).lower(jax.ShapeDtypeStruct(shape, "float32"), 0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize("key", [-1, 0.5, "a", None, np.zeros(3, np.uint32)])
def test_a_bad_key_is_refused(key):
    with pytest.raises(TypeError, match="step number"):
        stochastic_round(HALFWAY, key)


def test_leaves_of_one_shape_share_a_kernel():
    """Or a deep model would compile its rounding once for each leaf."""
    leaves = [jnp.ones((16, 16), jnp.bfloat16)] * 8
    step = precision_lower(lambda ws, gs: [w - 1e-3 * g for w, g in zip(ws, gs, strict=True)])
    text = step.lower(leaves, leaves).compile().as_text()
    bodies = re.findall(r"^%?fused\S* \(.*?\{\n(.*?)^\}", text, re.S | re.M)
    kernels = [re.sub(r"%[\w.-]+|, metadata=.*", "", body) for body in bodies if "iota" in body]
    assert len(kernels) == 8 and len(set(kernels)) == 1
