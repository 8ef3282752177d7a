"""How the time and memory of `bf16-opt --bf16-pipeline` grow with the size of a module.

    python benchmarks/pipeline_scaling.py [--ops 7000 21000 70000] [--rounds 3] [--save DIRECTORY]

The module is the MLIR text of an Adam step of a transformer with unrolled layers: bf16 weights
and moments, data-parallel under `shard_map`, with a `psum` of each gradient. The yardstick is the
time that MLIR itself takes to parse, verify and print that text.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEVICES, BATCH, LENGTH, WIDTH, VOCABULARY = 4, 32, 128, 256, 1024


@dataclass(frozen=True)
class Measurement:
    mlir_seconds: float  # To parse, verify and print.
    passes_seconds: float
    tool_seconds: float  # To read, run the passes and print.
    peak_bytes: int  # Of the tool's run, beyond what its libraries take.


def train_step_text(layers: int) -> str:
    import jax
    import jax.numpy as jnp

    def normalized(x: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)

    def loss_of(params: Any, tokens: Any) -> Any:
        params = jax.tree.map(lambda weight: weight.astype(jnp.float32), params)
        x = params["embedding"][tokens]
        for layer in params["layers"]:
            h = normalized(x)
            q, k, v = (h @ layer[name] for name in ("query", "key", "value"))
            x += jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, k) / WIDTH**0.5) @ v
            x += jax.nn.gelu(normalized(x) @ layer["up"]) @ layer["down"]
        log_p = jax.nn.log_softmax(normalized(x) @ params["embedding"].T)
        return -jnp.take_along_axis(log_p[:, :-1], tokens[:, 1:, None], axis=-1).mean()

    def step(params: Any, mean: Any, variance: Any, tokens: Any) -> Any:
        local = jax.lax.pcast(params, "data", to="varying")
        loss, grads = jax.lax.pmean(jax.value_and_grad(loss_of)(local, tokens), "data")
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, variance, grads)
        params = jax.tree.map(
            lambda w, m, v: w - 1e-3 * m / (jnp.sqrt(v) + 1e-8), params, mean, variance
        )
        return params, mean, variance, loss

    def weight(rows: int = WIDTH) -> Any:
        return jax.ShapeDtypeStruct((rows, WIDTH), jnp.bfloat16)

    layer = {name: weight() for name in ("query", "key", "value", "up", "down")}
    state = {"embedding": weight(VOCABULARY), "layers": [layer] * layers}
    tokens = jax.ShapeDtypeStruct((BATCH, LENGTH), jnp.int32)
    mesh = jax.sharding.AbstractMesh((DEVICES,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = (jax.P(), jax.P(), jax.P(), jax.P("data"))
    sharded = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P())
    traced = jax.jit(sharded, donate_argnums=(0, 1, 2)).trace(state, state, state, tokens)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def count_ops(text: str) -> int:
    from jaxlib.mlir import ir

    from bf16lower_passes.ir.inlining import nested_ops
    from bf16lower_tools.compat import make_context

    with make_context():
        module = ir.Module.parse(text)
        return len(nested_ops(module.operation))


def generate(sizes: list[int]) -> tuple[str, list[tuple[int, str]]]:
    """A step of one layer, and a step of about each size with its true number of ops."""
    smallest = train_step_text(1)
    one, two = count_ops(smallest), count_ops(train_step_text(2))
    texts = [train_step_text(max(1 + round((size - one) / (two - one)), 1)) for size in sizes]
    return smallest, [(count_ops(text), text) for text in texts]


def measure(warm_up: str, text: str) -> Measurement:
    from jaxlib.mlir import ir

    from bf16lower_passes.declarations import Pipeline
    from bf16lower_passes.pipeline import run_passes
    from bf16lower_tools.arguments import Request
    from bf16lower_tools.compat import make_context
    from bf16lower_tools.console import Console
    from bf16lower_tools.job import run_job

    class Quiet(Console):
        def log(self, text: str) -> None:
            """The plain lowering has rounded its decay rates, and each would get a warning."""

    def run_tool(source: str) -> None:
        if not run_job(Request(steps=(Pipeline(),)), source.encode(), Quiet()).ok:
            raise SystemExit("bf16-opt refused the generated module.")

    run_tool(warm_up)  # Loads the libraries.
    loaded = _peak_bytes()
    _, tool_seconds = _timed(lambda: run_tool(text))
    peak_bytes = _peak_bytes() - loaded
    with make_context():
        module, parse_seconds = _timed(lambda: ir.Module.parse(text))  # Parsing verifies.
        _, print_seconds = _timed(lambda: module.operation.get_asm(assume_verified=True))
        outcome, passes_seconds = _timed(lambda: run_passes(module, [Pipeline()]))
    missing = {"narrowed", "compressed", "rounded"} - {d.action for d in outcome.decisions}
    if missing:
        raise SystemExit(f"Nothing was {' or '.join(missing)}, so the time would mean little.")
    return Measurement(parse_seconds + print_seconds, passes_seconds, tool_seconds, peak_bytes)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """A process's peak memory never falls, and a child inherits it, so this one stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def table_row(ops: int, rounds: list[Measurement]) -> str:
    mlir, passes, tool, peak = (
        statistics.median(column)
        for column in zip(*(vars(m).values() for m in rounds), strict=True)
    )
    return (
        f"| {ops:,} | {mlir:.2f} s | {passes:.2f} s | {passes / mlir:.1f}× | {tool:.2f} s "
        f"| {tool / mlir:.1f}× | {tool / ops * 1e6:.0f} µs | {peak / 2**20:.0f} MiB "
        f"| {peak / ops / 2**10:.1f} KiB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ops", type=int, nargs="+", default=[7000, 21000, 70000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="also write the modules into this directory")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")

    warm_up, modules = in_new_process(generate, options.ops)
    print(
        "| ops | MLIR alone | passes | ÷ MLIR | bf16-opt | ÷ MLIR | an op | peak memory | an op |"
    )
    print("|---" * 9 + "|", flush=True)
    for ops, text in modules:
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"train_step_{ops}.mlir").write_text(text)
        rounds = [in_new_process(measure, warm_up, text) for _ in range(options.rounds)]
        print(table_row(ops, rounds), flush=True)

    from timing import describe_machine

    print(f"\nMedians of {options.rounds}. {describe_machine()}")


if __name__ == "__main__":
    main()
