"""What a memory budget costs, beside an expert's `jax.checkpoint`.

`least` compiles four networks under "min", and fails if one needs more memory than the expert's,
or over 1.4× the FLOPs. `curve` times the decoder at five budgets, and draws memory against time.
`scaling` times the passes at 12 and at 120 layers.
"""

import argparse
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jaxlib.mlir import ir
from matplotlib.figure import Figure

from benchmarks.harness import tables
from benchmarks.harness.timing import Timing, race
from benchmarks.models import deep_networks
from benchmarks.models.deep_networks import NETWORKS, Network
from bf16lower import Policy, precision_lower
from bf16lower_passes.analysis.memory import Work
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import Pipeline
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.pipeline import run_passes

MOST_FLOPS = 1.4
SHARES = (1 / 2, 1 / 4, 1 / 8)  # Of the default's temporaries. With "auto" and "min", five budgets.
SAVING_DOTS = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)


def flops(lowered: Any) -> float:
    """Of matmuls and convolutions, with loop trips. XLA's own count takes each loop once."""
    module = lowered.compiler_ir()
    with module.context, ir.Location.unknown():
        program = Program(copy_module(module))
        return sum(map(Work(program).flops, program.ops_of(program.entries[0].body)))


def mib(compiled: Any) -> float:
    return float(compiled.memory_analysis().temp_size_in_bytes / 2**20)


def under(network: Network, budget: Any, **options: Any) -> Any:
    step = precision_lower(network.gradient(), Policy(memory_budget=budget), **options)
    return step.lower(*network.arguments)


def least(target: str) -> bool:
    rows = [["temporary MiB", "f32", "default", "the expert", '"min"', "FLOPs: expert", '"min"']]
    holds = True
    for name, make in NETWORKS.items():
        network = make()
        plain, expert = (
            jax.jit(fun).lower(*network.arguments)
            for fun in (network.gradient(), network.expert_gradient())
        )
        roomy, ours = (under(network, budget, target=target) for budget in ("auto", "min"))
        sizes = [mib(each.compile()) for each in (plain, roomy, expert, ours)]
        costs = [flops(each) / flops(plain) for each in (expert, ours)]
        rows.append([name, *(f"{x:,.0f}" for x in sizes), *(f"{x:.2f}×" for x in costs)])
        holds &= sizes[3] <= sizes[2] and costs[1] <= MOST_FLOPS
    tables.show(rows, machine=tables.compiled_for(target))
    return holds


def curve(rounds: int, path: Path) -> bool:
    network = deep_networks.decoder()
    roomy = under(network, "auto")
    used = roomy.compile().memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes
    ours = {"default": roomy}
    for share in SHARES:
        ours[f"{share:.0%} of its temporaries"] = under(
            network, held + share * used.temp_size_in_bytes
        )
    ours['"min"'] = under(network, "min")
    # In f32 as well, since that is the faster on a CPU without bf16 instructions.
    rivals: dict[str, Callable[..., Any]] = {"f32": network.gradient()}
    for name, wrap in (("dots_saveable", SAVING_DOTS), ("checkpoint", jax.checkpoint)):
        rivals[f"f32, {name}"] = jax.grad(functools.partial(network.loss, wrap=wrap))
        rivals[f"bf16, {name}"] = network.expert_gradient(wrap)
    lowered = {name: jax.jit(fun).lower(*network.arguments) for name, fun in rivals.items()} | ours
    compiled = {name: each.compile() for name, each in lowered.items()}
    calls = {name: functools.partial(run, *network.arguments) for name, run in compiled.items()}
    timings = race(calls, rounds=rounds, warmup=1)
    sizes = {name: mib(each) for name, each in compiled.items()}
    rows = [["", "temporary MiB", "FLOPs", "time", "speed"]]
    for name, timing in timings.items():
        cost, speed = (
            flops(lowered[name]) / flops(lowered["f32"]),
            timing.speedup_over(timings["f32"]),
        )
        rows.append([name, f"{sizes[name]:,.0f}", f"{cost:.2f}×", str(timing), f"{speed:.2f}×"])
    tables.show(rows)
    draw(sizes, timings, list(ours), path)
    return all(
        any(sizes[n] <= sizes[rival] and timings[n].speedup_over(timings[rival]) >= 1 for n in ours)
        for rival in rivals
    )


def scaling(target: Any) -> bool:
    rows, per_layer = [["layers", *(f'"{each}"' for each in ("auto", "min"))]], []
    for layers in (12, 120):
        config = dataclasses.replace(deep_networks.DECODER, layers=layers)
        network = deep_networks.decoder(config)
        module = jax.jit(network.gradient()).lower(*network.arguments).compiler_ir()
        seconds = []
        for budget in ("auto", "min"):
            start = time.process_time()
            run_passes(module, [Pipeline(target=target, memory_budget=budget)])
            seconds.append(time.process_time() - start)
        rows.append([str(layers), *(f"{each:.1f} s" for each in seconds)])
        per_layer.append(seconds[1] / layers)
    tables.show(rows)
    return per_layer[1] <= 1.5 * per_layer[0]


def draw(sizes: dict[str, float], timings: dict[str, Timing], ours: list[str], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = {"bf16lower": ours} | {
        f"jax.checkpoint in {dtype}": [name for name in sizes if name.startswith(dtype)]
        for dtype in ("f32", "bf16")
    }
    for label, names in lines.items():
        axes.plot([sizes[n] for n in names], [timings[n].median for n in names], "o-", label=label)
    axes.set(xlabel="temporary memory (MiB)", ylabel="seconds for a gradient", xscale="log")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"The curves are in {path}.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["least", "curve", "scaling"])
    parser.add_argument("--target", choices=["cpu", "cpu-bf16"], default="cpu-bf16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("build/memory_budget.png"))
    options = parser.parse_args(arguments)
    if options.what == "curve":
        holds = curve(options.rounds, options.plot)
    else:
        holds = {"least": least, "scaling": scaling}[options.what](options.target)
    return tables.exit_status([] if holds else [options.what])


if __name__ == "__main__":
    sys.exit(main())
