"""Each way of running a workload. All of them donate their state, or update it in place."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jmp
import numpy as np

from bf16lower import Policy, precision_lower, to_bf16
from timing import with_state
from transformer import OPTIMIZER, by_hand, train_step
from workloads import Workload


@dataclass(frozen=True)
class Contestant:
    call: Callable[[], Any]
    answer: Any  # The first gradients, or the first logits.
    memory: Any = None  # XLA's `memory_analysis()`.


def contestants(
    workload: Workload, policy: Policy, with_jmp: bool, with_torch: bool
) -> dict[str, Contestant]:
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
    if with_torch and importlib.util.find_spec("torch"):
        entered["torch autocast"] = _in_torch(workload, compiles=False)
        entered["torch autocast, compiled"] = _in_torch(workload, compiles=True)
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


def _in_torch(workload: Workload, compiles: bool) -> Contestant:
    import torch

    import torch_models

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    def tensors(tree: Any, in_bf16: bool = False) -> Any:
        def tensor(leaf: jax.Array) -> torch.Tensor:
            dtype = torch.bfloat16 if in_bf16 and leaf.dtype == np.float32 else None
            return torch.tensor(np.array(leaf), device=device, dtype=dtype)

        return jax.tree.map(tensor, tree)

    def prepared(fun: Callable[..., Any]) -> Callable[..., Any]:
        return torch.autocast(device, torch.bfloat16)(torch.compile(fun) if compiles else fun)

    torch.compiler.reset()  # Or a second shape would be compiled as a dynamic one.
    model = prepared(getattr(torch_models, workload.model.__name__))
    params, batch = tensors(workload.params, workload.in_bf16), tensors(workload.batch)
    if workload.cache is not None:
        cache = tensors(workload.cache, in_bf16=True)

        def decode() -> torch.Tensor:
            with torch.no_grad():
                logits = model(cache, params, *batch)[1]
            finish()
            return logits

        return Contestant(decode, decode().float().cpu().numpy())

    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(params)]
    optimizer = torch.optim.AdamW(leaves, lr=1e-4, weight_decay=1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(params, *batch).backward()
        optimizer.step()
        finish()

    step()
    return Contestant(step, jax.tree.map(lambda leaf: leaf.grad.float().cpu().numpy(), params))
