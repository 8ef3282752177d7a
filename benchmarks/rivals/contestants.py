"""Each way of running a workload. All of them donate their state, or update it in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jmp

from benchmarks.harness.timing import with_state
from benchmarks.models.transformer import OPTIMIZER, by_hand, train_step
from benchmarks.models.workloads import Workload
from bf16lower import Policy, precision_lower, to_bf16


@dataclass(frozen=True)
class Contestant:
    """One compiled way to run a workload."""

    call: Callable[[], Any]
    answer: Any  # The first gradients, or the first logits.
    memory: Any  # XLA's `memory_analysis()`.


def contestants(workload: Workload, policy: Policy, with_jmp: bool) -> dict[str, Contestant]:
    model = workload.model

    def lowered(fun: Callable[..., Any], **options: Any) -> Any:
        return precision_lower(fun, policy, **options)

    entered = {"f32": _in_jax(workload, model, jax.jit, in_bf16=False)}
    if workload.in_bf16:
        entered["by hand"] = _in_jax(workload, model, jax.jit, in_bf16=True)
    else:
        # By hand, a cache is stored in bf16 too: casting it in each step would be unfair.
        entered["by hand"] = _in_jax(workload, by_hand(model), jax.jit, cache_in_bf16=True)
    if with_jmp and not workload.in_bf16:
        entered["jmp"] = _in_jax(workload, _with_jmp(model), jax.jit, cache_in_bf16=True)
    entered["bf16lower"] = _in_jax(workload, model, lowered, workload.in_bf16)
    return entered


def _with_jmp(model: Callable[..., Any]) -> Callable[..., Any]:
    policy = jmp.get_policy("params=float32,compute=bfloat16,output=float32")
    return lambda *args: model(*policy.cast_to_compute(args))


def _in_jax(
    workload: Workload,
    model: Callable[..., Any],
    jit: Callable[..., Any],
    in_bf16: bool = False,
    cache_in_bf16: bool = False,
) -> Contestant:
    stored = to_bf16 if in_bf16 else lambda tree: tree
    params = stored(workload.params)
    if workload.cache is None:
        state, rest = (params, stored(OPTIMIZER.init(workload.params))), workload.batch
        step = jit(train_step(model), donate_argnums=(0, 1))
        answer = jit(jax.grad(model))(params, *rest)
    else:
        state = (to_bf16(workload.cache) if cache_in_bf16 else stored(workload.cache),)
        rest, step = (params, *workload.batch), jit(model, donate_argnums=0)
        answer = with_state(step, state, *rest)()[1]
    memory = step.lower(*state, *rest).compile().memory_analysis()
    return Contestant(with_state(step, state, *rest), answer, memory)
