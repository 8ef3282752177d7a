"""Compile layers with a bias and an activation for an H100, and compare their kernels with those
of bf16 by hand. A barrier or a cast in the wrong place would cost a pass over memory.

Run it through `make check-gpu`.
"""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.accelerators.steps import MOST_OF_BY_HAND
from benchmarks.harness import tables
from benchmarks.harness.compiled_hlo import CompiledModule
from benchmarks.harness.deviceless import absent_devices, check_offline, deviceless_parser
from benchmarks.models import transformer
from bf16lower import precision_lower

LAYERS = 4
_LIBRARY_EPILOGUE = re.compile(r'"epilogue":"(?!DEFAULT)|convBiasActivationForward')
HEADING = [
    "layers",
    "",
    "matmuls with a fused bias or activation",
    "kernels",
    "bytes accessed (MiB)",
]


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


# The product, the activation, and the shapes of a weight and of the input.
NETWORKS = {
    "dense-relu": (jnp.matmul, jax.nn.relu, (2048, 2048), (8192, 2048)),
    "dense-gelu": (jnp.matmul, jax.nn.gelu, (2048, 2048), (8192, 2048)),
    "conv-relu": (convolve, jax.nn.relu, (3, 3, 128, 128), (64, 56, 56, 128)),
}


@dataclass(frozen=True)
class Kernels:
    """What one executable launches."""

    fused: int  # Matmuls and convolutions that also add a bias or apply an activation.
    count: int
    accessed_bytes: int

    @classmethod
    def of(cls, text: str) -> "Kernels":
        module = CompiledModule(text)
        kernels = [one for schedule, _ in module.schedules() for one in schedule]

        def is_fused(kernel: Any) -> bool:
            ops = list(module.inside(kernel))
            products = [op for op in ops if op.is_matmul]
            reached = set(products)
            for op in ops:
                if not reached.isdisjoint(op.operands):
                    reached.add(op)
            return any(op.opcode in ("add", "maximum") for op in reached) or any(
                _LIBRARY_EPILOGUE.search(op.attributes) for op in products
            )

        return cls(sum(map(is_fused, kernels)), len(kernels), module.bytes_accessed())


def compare(
    name: str, is_training: bool, device: Any, dump: Path | None, rows: list[list[str]]
) -> list[str]:
    """Add a network's row, and return the checks that it fails."""
    product, activation, weight, batch = NETWORKS[name]
    mode = "training" if is_training else "inference"

    def network(layers: Any, x: jax.Array) -> jax.Array:
        for w, b in layers[:-1]:
            x = activation(product(x, w) + b)
        x = product(x, layers[-1][0]).astype(jnp.float32)
        return jnp.square(x).mean() if is_training else x

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

    def kernels(way: str, jit: Callable[..., Any], fun: Callable[..., Any]) -> Kernels:
        layers = [(array(*weight), array(weight[-1]))] * LAYERS
        step = jit(jax.grad(fun) if is_training else fun)
        text = step.lower(layers, array(*batch)).compile().as_text()
        if dump:
            (dump / f"{name}-{mode}-{way}.hlo").write_text(text)
        return Kernels.of(text)

    theirs = kernels("by-hand", jax.jit, transformer.by_hand(network))
    ours = kernels("lowered", precision_lower, network)
    sizes = " / ".join(f"{each.accessed_bytes / 2**20:,.0f}" for each in (theirs, ours))
    counts = f"{theirs.fused} / {ours.fused}", f"{theirs.count} / {ours.count}"
    tables.add(rows, name, mode, *counts, sizes)
    claims = {
        "fuses as many as bf16 by hand": ours.fused >= theirs.fused,
        "launches no more kernels": ours.count <= theirs.count,
    }
    # Inference keeps a matmul's result in f32, on purpose, and XLA fuses no GELU into a matmul.
    if is_training or activation is jax.nn.relu:
        most = MOST_OF_BY_HAND * theirs.accessed_bytes
        claims[f"accesses at most {MOST_OF_BY_HAND}× its bytes"] = ours.accessed_bytes <= most
    return [f"{name}, {mode}: {claim}" for claim, holds in claims.items() if not holds]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.set_defaults(target="gpu")
    options = parser.parse_args(arguments)
    check_offline(parser, options)
    jax.config.update("jax_platforms", "cpu")
    device = absent_devices("gpu", options.gpu_spec)[0]
    rows = [HEADING]
    failed = [
        claim
        for name in options.only
        for is_training in (False, True)
        for claim in compare(name, is_training, device, options.dump, rows)
    ]
    tables.show(
        rows, "figures are bf16 by hand / decorated", tables.compiled_for(device.device_kind)
    )
    return tables.exit_status(failed)


if __name__ == "__main__":
    sys.exit(main())
