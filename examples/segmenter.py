"""A recurrent 3D-convolution segmenter on bf16 volumes, with a weighted sigmoid cross-entropy.

The volumes are synthetic: each holds one faint ball in noise. The network reads its own last
mask with the volume, and refines it a few times.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from training import Example, State, Tree, compare_with_f32

SIDE, CHANNELS, PASSES = 10, 16, 3
FOREGROUND_WEIGHT = 4.0


def volumes(seed: int, count: int = 4) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    voxels = np.stack(np.indices((SIDE,) * 3), -1)
    centres = rng.uniform(2, SIDE - 3, (count, 1, 1, 1, 3))
    radii = rng.uniform(2, 3.5, (count, 1, 1, 1, 1))
    masks = np.linalg.norm(voxels - centres, axis=-1, keepdims=True) < radii
    return (masks + rng.normal(0, 0.7, masks.shape)).astype(np.float32), masks


def convolve(layer: Tree, x: jax.Array) -> jax.Array:
    layout = ("NDHWC", "DHWIO", "NDHWC")
    y = jax.lax.conv_general_dilated(x, layer["kernel"], (1, 1, 1), "SAME", None, None, layout)
    return y + layer["bias"]


def segment(params: Tree, volume: jax.Array) -> jax.Array:
    """The logits of the mask after each pass."""

    def refine(logits: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        x = jnp.concatenate([volume, jax.nn.sigmoid(logits)], -1)
        x = jax.nn.relu(convolve(params["in"], x))
        x += jax.nn.relu(convolve(params["hidden"], x))
        logits += convolve(params["out"], x)
        return logits, logits

    return jax.lax.scan(refine, jnp.zeros_like(volume), length=PASSES)[1]


def loss(params: Tree, batch: Tree) -> jax.Array:
    volume, mask = batch
    errors = optax.sigmoid_binary_cross_entropy(segment(params, volume), mask)
    return jnp.where(mask, FOREGROUND_WEIGHT * errors, errors).mean()


def init(seed: int) -> State:
    rng = np.random.default_rng(seed)

    def layer(size: int, inputs: int, outputs: int) -> Tree:
        kernel = rng.normal(0, (size**3 * inputs) ** -0.5, (size, size, size, inputs, outputs))
        return {"kernel": jnp.asarray(kernel, jnp.float32), "bias": jnp.zeros(outputs)}

    layers = layer(3, 2, CHANNELS), layer(3, CHANNELS, CHANNELS), layer(1, CHANNELS, 1)
    return {"params": dict(zip(("in", "hidden", "out"), layers, strict=True))}


@jax.jit
def dice(state: State) -> jax.Array:
    volume, mask = volumes(seed=2**31, count=64)
    found = segment(state["params"], jnp.asarray(volume))[-1] > 0
    return 2 * (found & mask).sum() / (found.sum() + mask.sum())


EXAMPLE = Example(
    metric="Held-out Dice score",
    steps=150,
    optimizer=optax.adam(optax.cosine_decay_schedule(5e-3, 150)),
    init=init,
    batch=volumes,
    loss=loss,
    evaluate=dice,
    bf16=True,
)

if __name__ == "__main__":
    compare_with_f32(EXAMPLE)
