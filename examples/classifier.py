"""An f32 Flax convolutional network with batch norm, on scikit-learn's handwritten digits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import digits
from training import Example, Loss, State, Step, Tree, compare_with_f32


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = images[..., None]
        for channels, stride in ((32, 1), (64, 2), (64, 1)):
            x = nn.Conv(channels, (3, 3), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        return nn.Dense(10)(x.mean((1, 2)))


def loss(params: Tree, batch_stats: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
    images, labels = batch
    variables = {"params": params, "batch_stats": batch_stats}
    logits, changed = Classifier().apply(variables, images, True, mutable="batch_stats")
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return errors.mean(), changed["batch_stats"]


def make_step(loss: Loss, optimizer: optax.GradientTransformation) -> Step:
    def step(state: State, batch: Tree) -> tuple[State, jax.Array]:
        gradient = jax.value_and_grad(loss, has_aux=True)
        (value, batch_stats), grads = gradient(state["params"], state["batch_stats"], batch)
        updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "batch_stats": batch_stats, "opt_state": opt_state}, value

    return step


@jax.jit
def init(seed: int) -> State:
    return dict(Classifier().init(jax.random.key(seed), jnp.zeros((1, 8, 8)), False))


@jax.jit
def accuracy(state: State) -> jax.Array:
    images, labels = digits.held_out()
    variables = {name: state[name] for name in ("params", "batch_stats")}
    return (jnp.asarray(Classifier().apply(variables, images, False)).argmax(-1) == labels).mean()


EXAMPLE = Example(
    metric="Held-out accuracy",
    steps=300,
    optimizer=optax.adam(optax.cosine_decay_schedule(3e-3, 300)),
    init=init,
    batch=lambda seed: digits.training_batch(seed, 64),
    loss=loss,
    evaluate=accuracy,
    make_step=make_step,
)

if __name__ == "__main__":
    compare_with_f32(EXAMPLE)
