"""What the training examples share: their form, their loop, and the comparison with f32."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import optax
from tqdm import trange

from bf16lower import Policy, precision_lower, to_bf16

Tree = Any
State = dict[str, Tree]
Loss = Callable[..., Any]
Step = Callable[[State, Tree], tuple[State, jax.Array]]

# The default, "auto", would leave matmuls in f32 on a CPU that has no bf16 instructions.
POLICY = Policy(matmul="all")


def gradient_step(loss: Loss, optimizer: optax.GradientTransformation) -> Step:
    def step(state: State, batch: Tree) -> tuple[State, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state["params"], batch)
        updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt_state": opt_state}, value

    return step


@dataclass(frozen=True)
class Example:
    """A training job. `step` and `arguments` are all that it takes to run or compile one.

    Attributes:
        init: the f32 variables for a seed, with the trained ones under "params".
        batch: f32 data from a generator's seed; every array of rank 1 or more has the batch first.
        loss: takes the parameters first and a batch last.
        evaluate: the metric of some f32 state.
        bf16: the lowered run has its inputs and its state in bf16.
    """

    metric: str
    steps: int
    optimizer: optax.GradientTransformation
    init: Callable[[int], State]
    batch: Callable[[int], Tree]
    loss: Loss
    evaluate: Callable[[State], Any]
    bf16: bool = False
    make_step: Callable[[Loss, optax.GradientTransformation], Step] = gradient_step

    @property
    def step(self) -> Step:
        return self.make_step(self.loss, self.optimizer)

    def arguments(self, seed: int = 0, *, bf16: bool = False) -> tuple[State, Tree]:
        """The initial state and a batch."""
        variables = self.init(seed)
        state = {**variables, "opt_state": self.optimizer.init(variables["params"])}
        return to_bf16((state, self.batch(0))) if bf16 else (state, self.batch(0))

    def train(self, step: Step, steps: int, seed: int = 0, *, bf16: bool = False) -> State:
        """The state after some steps, widened to f32."""
        state, _ = self.arguments(seed, bf16=bf16)
        for number in trange(steps, leave=False, disable=not sys.stderr.isatty()):
            batch = self.batch(seed * steps + number)
            state, _ = step(state, to_bf16(batch) if bf16 else batch)
        return jax.tree.map(lambda x: x.astype("float32") if x.dtype == "bfloat16" else x, state)


def compare_with_f32(example: Example, arguments: Sequence[str] | None = None) -> None:
    """Train in f32 from several seeds, and under the decorator from the first, and print both."""
    parser = argparse.ArgumentParser(description=sys.modules[example.loss.__module__].__doc__)
    parser.add_argument("--steps", type=int, default=example.steps)
    parser.add_argument("--seeds", type=int, default=3, help="how many f32 runs")
    options = parser.parse_args(arguments)
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds cannot be under 1; pass 1 or more.")

    plain = jax.jit(example.step, donate_argnums=0)
    lowered = precision_lower(example.step, POLICY, donate_argnums=0)
    print(lowered.report(*example.arguments(bf16=example.bf16)))

    print(f"\n{example.metric} after {options.steps} steps")
    metrics = []
    for seed in range(options.seeds):
        metrics.append(float(example.evaluate(example.train(plain, options.steps, seed))))
        print(f"  f32, seed {seed}               {metrics[-1]:.4f}", flush=True)
    metric = float(example.evaluate(example.train(lowered, options.steps, bf16=example.bf16)))
    print(f"  @precision_lower, seed 0  {metric:.4f}")
    print(
        f"The decorated run is {metric - metrics[0]:+.4f} ({metric / metrics[0] - 1:+.2%}) from "
        f"its f32 run; the f32 seeds spread over {max(metrics) - min(metrics):.4f}."
    )
