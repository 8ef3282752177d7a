"""Compile GPT-2 small's step for one H100 or one TPU v5e chip, beside the expert's, and check it.

Run it through `make check-accelerators`, which takes the network away first.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.accelerators.steps import Figures
from benchmarks.harness import tables
from benchmarks.harness.deviceless import (
    absent_devices,
    allow_cudnn_attention,
    check_offline,
    deviceless_parser,
)
from benchmarks.memory.budgets import MOST_FLOPS, flops
from benchmarks.models import long_models, transformer
from bf16lower import Policy, precision_lower

# The most of the expert's temporary memory, and of the bytes that the expert accesses.
LIMITS = {"gpu": (0.8, 1.1), "tpu": (1.0, 1.1)}
WAYS = ("f32", "by-hand", "expert", "tiled", "lowered", "checkpoint", "min")
POLICIES = {"tiled": Policy(attention="tiled"), "lowered": None, "min": Policy(memory_budget="min")}


def step_of(way: str, target: str) -> Any:
    losses = {
        "by-hand": transformer.by_hand(long_models.loss),
        "expert": long_models.expert_loss(target),
        "checkpoint": long_models.expert_loss(target, jax.checkpoint),
    }
    step = transformer.train_step(losses.get(way, long_models.loss))
    if way in POLICIES:
        return precision_lower(step, POLICIES[way], donate_argnums=(0, 1))
    return jax.jit(step, donate_argnums=(0, 1))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("target", choices=LIMITS)
    parser.add_argument("--also", nargs="+", choices=["f32", "by-hand", "tiled"], default=[])
    options = parser.parse_args(arguments)
    check_offline(parser, options)
    if options.target == "gpu":
        allow_cudnn_attention(parser)
    jax.config.update("jax_platforms", "cpu")
    device = absent_devices(options.target, options.gpu_spec)[0]

    config = long_models.GPT2_SMALL
    params = jax.eval_shape(lambda: long_models.init(config))
    shapes = params, jax.eval_shape(transformer.OPTIMIZER.init, params), transformer.tokens(config)
    sharding = NamedSharding(Mesh(np.array([device]), ("data",)), PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    wanted = (*options.also, "expert", "lowered", "checkpoint", "min")
    steps = {way: step_of(way, options.target) for way in WAYS if way in wanted}
    figures = {
        way: Figures.of(step.lower(*args), options.dump and options.dump / f"gpt2-{way}.hlo")
        for way, step in steps.items()
    }

    expert, ours = figures["expert"], figures["lowered"]
    rows = [["GPT-2 small, 8 × 1,024", "temporary MiB", "bytes accessed, MiB"]]
    for way, each in figures.items():
        pairs = [
            (each.temporary_bytes, expert.temporary_bytes),
            (each.accessed_bytes, expert.accessed_bytes),
        ]
        rows.append([way, *(f"{a / 2**20:,.0f} ({a / b:.2f}×)" for a, b in pairs)])
    tables.show(rows, machine=tables.compiled_for(f"one {device.device_kind}"))

    codes = [decision.code for decision in steps["lowered"].report(*args).decisions]
    memory, accessed = LIMITS[options.target]
    checks = {
        "all attention is fused": codes.count("attention-fused") == config.layers,
        f"temporary memory is at most {memory}× the expert's": ours.temporary_bytes
        <= memory * expert.temporary_bytes,
    }
    cost = flops(steps["min"].lower(*args)) / flops(steps["lowered"].lower(*args))
    print(f'"min" takes {cost:.2f}× the FLOPs.')
    claim = f'"min" needs no more than jax.checkpoint, for at most {MOST_FLOPS}× the FLOPs'
    is_smaller = figures["min"].temporary_bytes <= figures["checkpoint"].temporary_bytes
    checks[claim] = is_smaller and cost <= MOST_FLOPS
    claim = f"bytes accessed are at most {accessed}× the expert's"
    checks[claim] = ours.accessed_bytes <= accessed * expert.accessed_bytes
    return tables.exit_status([claim for claim, holds in checks.items() if not holds])


if __name__ == "__main__":
    sys.exit(main())
