"""A Bayesian digit classifier on bf16 inputs: flipout layers round a Gumbel-softmax code.

Without the decorator two parts fail in bf16: the sampler hardly ever draws a rare class, and
correlated noise needs a Cholesky factorization, which has no bf16 kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import digits
from bf16lower import precision_lower
from training import Example, State, Tree, compare_with_f32

PIXELS, HIDDEN, CODES, CHOICES, CLASSES = 64, 256, 16, 8, 10
PRIOR_SCALE, KL_WEIGHT, TEMPERATURE = 0.5, 1e-6, 0.7


def relaxed_one_hot(key: jax.Array, logits: jax.Array, temperature: float) -> jax.Array:
    noise = jax.random.gumbel(key, logits.shape, logits.dtype)
    return jax.nn.softmax((logits + noise) / temperature)


def flipout_dense(key: jax.Array, layer: Tree, x: jax.Array) -> jax.Array:
    """One draw of the weights serves the batch; random signs make it differ for each row."""
    keys = jax.random.split(key, 3)
    mean, scale = layer["mean"], jax.nn.softplus(layer["rho"])
    change = scale * jax.random.normal(keys[0], mean.shape, mean.dtype)
    signs_in = jax.random.rademacher(keys[1], x.shape, x.dtype)
    signs_out = jax.random.rademacher(keys[2], (len(x), mean.shape[1]), x.dtype)
    return x @ mean + (x * signs_in) @ change * signs_out + layer["bias"]


def kl_to_prior(layer: Tree) -> jax.Array:
    ratio = jax.nn.softplus(layer["rho"]) / PRIOR_SCALE
    return ((ratio**2 + (layer["mean"] / PRIOR_SCALE) ** 2 - 1) / 2 - jnp.log(ratio)).sum()


def predict(params: Tree, images: jax.Array, key: jax.Array) -> jax.Array:
    keys = jax.random.split(key, 4)
    x = jax.nn.relu(flipout_dense(keys[0], params[0], images.reshape(-1, PIXELS)))
    logits = flipout_dense(keys[1], params[1], x).reshape(-1, CODES, CHOICES)
    code = relaxed_one_hot(keys[2], logits, TEMPERATURE)
    return flipout_dense(keys[3], params[2], code.reshape(len(x), -1))


def loss(params: Tree, batch: Tree) -> jax.Array:
    images, labels, seed = batch
    logits = predict(params, images, jax.random.key(seed))
    error = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return error + KL_WEIGHT * sum(map(kl_to_prior, params))


def init(seed: int) -> State:
    rng = np.random.default_rng(seed)

    def layer(inputs: int, outputs: int) -> Tree:
        return {
            "mean": jnp.asarray(rng.normal(0, inputs**-0.5, (inputs, outputs)), jnp.float32),
            "rho": jnp.full((inputs, outputs), -4, jnp.float32),
            "bias": jnp.zeros(outputs),
        }

    code = CODES * CHOICES
    return {"params": [layer(PIXELS, HIDDEN), layer(HIDDEN, code), layer(code, CLASSES)]}


@jax.jit
def accuracy(state: State) -> jax.Array:
    images, labels = digits.held_out()
    keys = jax.random.split(jax.random.key(0), 16)
    logits = jax.lax.map(lambda key: predict(state["params"], jnp.asarray(images), key), keys)
    return (jax.nn.softmax(logits).mean(0).argmax(-1) == labels).mean()


EXAMPLE = Example(
    metric="Held-out accuracy",
    steps=600,
    optimizer=optax.adam(3e-3),
    init=init,
    batch=lambda seed: (*digits.training_batch(seed, 128), np.uint32(seed)),
    loss=loss,
    evaluate=accuracy,
    bf16=True,
)


def rare_share(key: jax.Array, logits: jax.Array) -> jax.Array:
    """How often the sampler favours any class but the first."""
    samples = relaxed_one_hot(key, jnp.broadcast_to(logits, (4096, len(logits))), TEMPERATURE)
    return (samples.argmax(-1) > 0).mean()


def correlated(covariance: jax.Array, noise: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(covariance) @ noise


def show_failures() -> None:
    key, logits = jax.random.key(0), jnp.array([0] + [-9] * 999, jnp.bfloat16)
    print("How often one of 999 rare classes is drawn")
    print(f"  exactly           {1 - jax.nn.softmax(logits.astype(jnp.float32))[0]:.3f}")
    print(f"  plain bf16        {jax.jit(rare_share)(key, logits):.3f}")
    print(f"  @precision_lower  {precision_lower(rare_share)(key, logits):.3f}")

    covariance, noise = jnp.array([[4, 2], [2, 10]], jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    print("Correlated noise, from a Cholesky factor")
    try:
        print(f"  plain bf16        {jax.jit(correlated)(covariance, noise)}")
    except (NotImplementedError, TypeError) as error:  # Which one depends on JAX's version.
        print(f"  plain bf16        fails: {str(error).splitlines()[0]}")
    print(f"  @precision_lower  {precision_lower(correlated)(covariance, noise)}\n")


if __name__ == "__main__":
    show_failures()
    compare_with_f32(EXAMPLE)
