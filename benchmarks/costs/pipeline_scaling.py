"""How the time and memory of `bf16-opt --bf16-pipeline` grow with the size of a module.

    python -m benchmarks.costs.pipeline_scaling [--ops 7000 21000 70000] [--rounds 3] [--save DIR]

The module is the MLIR text of an Adam step of a transformer with unrolled layers: bf16 weights
and moments, data-parallel under `shard_map`, with a `psum` of each gradient. The yardstick is the
time that MLIR itself takes to parse, verify and print that text.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed

DEVICES, BATCH, LENGTH, WIDTH, VOCABULARY = 4, 32, 128, 256, 1024


@dataclass(frozen=True)
class Measurement:
    """Of one module, in one process."""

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
    from bf16lower_tools.diagnostics import Console
    from bf16lower_tools.job import run_job

    class Quiet(Console):
        """Drops the messages of `bf16-opt`."""

        def log(self, text: str) -> None:
            """The plain lowering has rounded its decay rates, and each would get a warning."""

    def run_tool(source: str) -> None:
        if not run_job(Request(steps=(Pipeline(),)), source.encode(), Quiet()).ok:
            raise SystemExit("bf16-opt refused the generated module.")

    run_tool(warm_up)  # Loads the libraries.
    loaded = peak_bytes()
    _, tool_seconds = timed(lambda: run_tool(text))
    grown = peak_bytes() - loaded
    with make_context():
        module, parse_seconds = timed(lambda: ir.Module.parse(text))  # Parsing verifies.
        _, print_seconds = timed(lambda: module.operation.get_asm(assume_verified=True))
        outcome, passes_seconds = timed(lambda: run_passes(module, [Pipeline()]))
    missing = {"narrowed", "compressed", "rounded"} - {d.action for d in outcome.decisions}
    if missing:
        raise SystemExit(f"Nothing was {' or '.join(missing)}, so the time would mean little.")
    return Measurement(parse_seconds + print_seconds, passes_seconds, tool_seconds, grown)


def table_row(ops: int, rounds: list[Measurement]) -> list[str]:
    mlir, passes, tool, peak = (
        statistics.median(column)
        for column in zip(*(vars(m).values() for m in rounds), strict=True)
    )
    times = (text for each in (passes, tool) for text in (f"{each:.2f} s", f"{each / mlir:.1f}×"))
    sizes = f"{peak / 2**20:.0f} MiB", f"{peak / ops / 2**10:.1f} KiB"
    return [f"{ops:,}", f"{mlir:.2f} s", *times, f"{tool / ops * 1e6:.0f} µs", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ops", type=int, nargs="+", default=[7000, 21000, 70000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="also write the modules into this directory")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")

    warm_up, modules = in_new_process(generate, options.ops)
    rows = [["ops", "MLIR alone", "passes", "÷ MLIR", "bf16-opt", "÷ MLIR", "an op"]]
    rows[0] += ["peak memory", "an op"]
    for ops, text in modules:
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"train_step_{ops}.mlir").write_text(text)
        rounds = [in_new_process(measure, warm_up, text) for _ in range(options.rounds)]
        tables.add(rows, *table_row(ops, rounds))
    tables.show(rows, f"medians of {options.rounds}")


if __name__ == "__main__":
    main()
