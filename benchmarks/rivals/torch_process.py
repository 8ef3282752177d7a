"""PyTorch's side of `make bench`, in a process that has no JAX in it.

It reads a pickled workload, and answers with the first loss or logits. Then each line of its input
asks for so many calls, and it answers once they have ended.
"""

import functools
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.rivals import torch_convnets, torch_models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensors(tree: Any, in_bf16: bool = False, name: str = "") -> Any:
    if isinstance(tree, dict):
        return {key: tensors(branch, in_bf16, key) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return [tensors(branch, in_bf16) for branch in tree]
    leaf = torch_convnets.as_stored(name, torch.tensor(tree, device=DEVICE))
    return leaf.bfloat16() if in_bf16 and leaf.is_floating_point() else leaf


def leaves_of(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in leaves_of(branch)]


def step_for(job: dict[str, Any]) -> Callable[[], torch.Tensor]:
    model = (vars(torch_models) | vars(torch_convnets))[job["model"]]
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=job["has_bf16"])
    model = autocast(torch.compile(model) if job["compiles"] else model)
    params, batch = (
        tensors(job["params"], job["has_bf16"] and job["in_bf16"]),
        tensors(job["batch"]),
    )
    if job["cache"] is not None:
        decode = functools.partial(model, tensors(job["cache"], job["has_bf16"]), params, *batch)
        return torch.no_grad()(lambda: decode()[1])
    leaves = [leaf.requires_grad_() for leaf in leaves_of(params)]
    optimizer = torch.optim.AdamW(leaves, lr=1e-4, weight_decay=1e-4, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(params, *batch)).backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever the compiler prints is no answer.
    step = step_for(pickle.load(sys.stdin.buffer))
    pickle.dump((torch.__version__.partition("+")[0], step().float().cpu().tolist()), answers)
    for calls in sys.stdin.buffer:
        for _ in range(int(calls)):
            step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        answers.write(b"\n")


if __name__ == "__main__":
    main()
