"""The public cross-entropies: check the arguments, then call a kernel."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from bf16lower_kernels import cross_entropy as sparse_kernel
from bf16lower_kernels import linear_cross_entropy as linear_kernel
from bf16lower_kernels.cross_entropy import IGNORED, INVALID, LossOptions


def sparse_softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> jax.Array:
    """The softmax cross-entropy of each row, in f32, with a fused gradient.

    A label that is out of range is a `ValueError`. If it is traced, and so cannot be checked,
    the loss and the gradient of its row are NaN.

    Args:
        logits: floats of shape `[..., classes]`; `-inf` masks a class.
        labels: integers of shape `[...]`.
        ignore_index: a label whose rows get a loss and a gradient of 0, such as -100 for padding.
        label_smoothing: the share of the target that is spread evenly over the unmasked classes.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each row.
    """
    options = _options(label_smoothing, z_loss)
    logits, labels = _floats("logits", logits), _integers(labels)
    if logits.ndim == 0 or logits.shape[-1] == 0 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits of shape {logits.shape} do not fit labels of shape {labels.shape}; "
            "pass logits of shape [..., classes], with at least one class, and labels of "
            "shape [...]."
        )
    return _sparse(logits, _targets(labels, logits.shape[-1], ignore_index), options)


def linear_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> jax.Array:
    """`sparse_softmax_cross_entropy(hidden @ weights, labels)`, without holding all the logits.

    The logits are accumulated in f32 and never rounded. The rows may be sharded in any way.

    Args:
        hidden: floats of shape `[..., width]`.
        weights: floats of shape `[width, classes]`.
        labels: integers of shape `[...]`.
        ignore_index: a label whose rows get a loss and a gradient of 0, such as -100 for padding.
        label_smoothing: the share of the target that is spread evenly over the classes.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each row.
    """
    options = _options(label_smoothing, z_loss)
    hidden, weights = _floats("hidden", hidden), _floats("weights", weights)
    labels = _integers(labels)
    if weights.ndim != 2 or weights.shape[1] == 0 or hidden.shape[-1:] != weights.shape[:1]:
        raise ValueError(
            f"hidden of shape {hidden.shape} does not fit weights of shape {weights.shape}; "
            "pass hidden of shape [..., width] and weights of shape [width, classes], with at "
            "least one class."
        )
    if hidden.shape[:-1] != labels.shape:
        raise ValueError(
            f"hidden of shape {hidden.shape} does not fit labels of shape {labels.shape}; "
            f"pass one label for each row, in shape {hidden.shape[:-1]}."
        )
    targets = _targets(labels, weights.shape[1], ignore_index)
    tile = linear_kernel.tile_classes(hidden, weights)
    return _linear(hidden, weights, targets, options, tile, ignore_index is not None)


@jax.jit(static_argnames="options")
def _sparse(logits: jax.Array, targets: jax.Array, options: LossOptions) -> jax.Array:
    spec = jax.typeof(logits).sharding.spec
    logits, targets = _vary_alike(*_shard_rows_alike(logits, targets, spec[-1]))
    return sparse_kernel.cross_entropy(logits, targets, options)


@jax.jit(static_argnames=("options", "tile", "ignores"))
def _linear(
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    options: LossOptions,
    tile: int,
    ignores: bool,
) -> jax.Array:
    mesh = _explicit_mesh(hidden, weights, targets)
    if mesh is not None:
        weights = jax.reshard(weights, NamedSharding(mesh, PartitionSpec()))
    hidden, targets = _shard_rows_alike(hidden, targets, None)
    if ignores:
        # Padding may hold NaN, which even a gradient of 0 would carry into that of the weights.
        hidden = jnp.where((targets == IGNORED)[..., None], 0, hidden)
    dtype = hidden.dtype
    if dtype != weights.dtype:
        dtype = sparse_kernel.accumulator_dtype(hidden, weights)
    hidden, weights, targets = _vary_alike(hidden.astype(dtype), weights.astype(dtype), targets)
    return linear_kernel.linear_cross_entropy(hidden, weights, targets, options, tile)


def _explicit_mesh(*arrays: jax.Array) -> Any:
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _shard_rows_alike(
    rows: jax.Array, targets: jax.Array, last_axis: Any
) -> tuple[jax.Array, jax.Array]:
    """On an explicit mesh, shard the labels as the rows are."""
    mesh = _explicit_mesh(rows, targets)
    if mesh is None:
        return rows, targets
    spec = tuple(jax.typeof(rows).sharding.spec)[:-1]
    if last_axis is None and not any(spec):
        spec = tuple(jax.typeof(targets).sharding.spec)
    return (
        jax.reshard(rows, NamedSharding(mesh, PartitionSpec(*spec, last_axis))),
        jax.reshard(targets, NamedSharding(mesh, PartitionSpec(*spec))),
    )


def _vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Under `shard_map`, JAX then sums a replicated operand's gradient, once, after the kernel."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    axes = frozenset().union(*varying)
    return [
        lax.pcast(array, tuple(sorted(axes - own)), to="varying") if axes - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def _options(label_smoothing: object, z_loss: object) -> LossOptions:
    return LossOptions(
        _number("label_smoothing", label_smoothing, 1, "from 0 to 1"),
        _number("z_loss", z_loss, math.inf, "that is finite, and 0 or more"),
    )


def _number(name: str, value: object, most: float, limits: str) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(
            f"{name} cannot be of type {type(value).__name__}; pass a Python number {limits}, "
            "as a static argument under jit."
        )
    if not (0 <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name} cannot be {value}; pass a number {limits}.")
    return float(value)


def _floats(name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} cannot have dtype {array.dtype}; pass bfloat16, float16 or float32 values."
        )
    return array


def _integers(labels: ArrayLike) -> jax.Array | np.ndarray:
    # Host labels stay in NumPy until they are checked: JAX would wrap a large int64 round.
    array = labels if isinstance(labels, jax.Array) else np.asarray(labels)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"labels cannot have dtype {array.dtype}; pass integer class numbers, such as "
            "one_hot_labels.argmax(-1)."
        )
    return array


def _targets(labels: jax.Array | np.ndarray, classes: int, ignore_index: object) -> jax.Array:
    """Labels as the kernels take them."""
    if ignore_index is not None and (
        not isinstance(ignore_index, numbers.Integral) or isinstance(ignore_index, bool)
    ):
        raise TypeError(
            f"ignore_index cannot be of type {type(ignore_index).__name__}; pass None or a "
            "Python integer, as a static argument under jit."
        )
    if isinstance(labels, np.ndarray):
        return jnp.asarray(_encode_checked(labels, classes, ignore_index))
    if not isinstance(labels, jax.core.Tracer):
        for shard in labels.addressable_shards:
            _encode_checked(np.asarray(shard.data), classes, ignore_index)
    return _encode(jnp, labels, classes, ignore_index)


def _encode_checked(labels: np.ndarray, classes: int, ignore_index: Any) -> np.ndarray:
    targets = _encode(np, labels, classes, ignore_index)
    if (bad := labels[targets == INVALID]).size:
        raise ValueError(
            f"The label {bad[0]} is outside the valid range [0, {classes}); correct it, or pass "
            f"ignore_index={bad[0]} if it marks padding."
        )
    return targets


def _encode(xp: Any, labels: Any, classes: int, ignore_index: Any) -> Any:
    if labels.dtype.itemsize < 4:
        labels = labels.astype(xp.int32)  # Or the number of classes might not fit.
    valid = (labels >= 0) & (labels < classes)
    targets = xp.where(valid, labels.astype(xp.int32), xp.int32(INVALID))
    limits = np.iinfo(labels.dtype)
    if ignore_index is not None and limits.min <= ignore_index <= limits.max:
        targets = xp.where(labels == labels.dtype.type(ignore_index), xp.int32(IGNORED), targets)
    return targets
