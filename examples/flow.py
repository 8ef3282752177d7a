"""An f32 normalizing flow, fitted to a banana-shaped density by Adam on the reverse KL divergence.

The step is traced once for the whole run: the schedule and the noise are arguments, not constants.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

from training import Example, State, Tree, compare_with_f32

DIMENSIONS, HIDDEN, COUPLINGS = 4, 128, 4


def target_log_density(x: jax.Array) -> jax.Array:
    """Normalized, so a perfect fit has a divergence of 0."""
    along, across = x[:, 0::2], x[:, 1::2]
    return (norm.logpdf(along, scale=1.5) + norm.logpdf(across, along**2 / 2 - 1, 0.3)).sum(-1)


def transform(params: Tree, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples of the flow and their log densities. Each coupling moves half of the coordinates."""
    fixed, moved = noise[:, 0::2], noise[:, 1::2]
    log_density = norm.logpdf(noise).sum(-1)
    for *hidden, (weights, bias) in params:
        h = fixed
        for hidden_weights, hidden_bias in hidden:
            h = jax.nn.silu(h @ hidden_weights + hidden_bias)
        shift, log_scale = jnp.split(h @ weights + bias, 2, axis=-1)
        log_scale = jnp.tanh(log_scale)
        fixed, moved = moved * jnp.exp(log_scale) + shift, fixed
        log_density -= log_scale.sum(-1)
    return jnp.stack([fixed, moved], -1).reshape(noise.shape), log_density


def reverse_kl(params: Tree, noise: jax.Array) -> jax.Array:
    samples, log_density = transform(params, noise)
    return (log_density - target_log_density(samples)).mean()


def base_noise(seed: int, count: int = 256) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, DIMENSIONS), np.float32)


def init(seed: int) -> State:
    rng = np.random.default_rng(seed)

    def dense(inputs: int, outputs: int, gain: float = 1) -> Tree:
        weights = rng.normal(0, gain * inputs**-0.5, (inputs, outputs))
        return jnp.asarray(weights, jnp.float32), jnp.zeros(outputs)

    def coupling() -> Tree:
        return dense(DIMENSIONS // 2, HIDDEN), dense(HIDDEN, HIDDEN), dense(HIDDEN, DIMENSIONS, 0.1)

    return {"params": [coupling() for _ in range(COUPLINGS)]}


EXAMPLE = Example(
    metric="Reverse KL divergence",
    steps=1000,
    optimizer=optax.adam(optax.cosine_decay_schedule(2e-3, 1000)),
    init=init,
    batch=base_noise,
    loss=reverse_kl,
    evaluate=lambda state: jax.jit(reverse_kl)(state["params"], base_noise(2**31, 2**16)),
)

if __name__ == "__main__":
    compare_with_f32(EXAMPLE)
