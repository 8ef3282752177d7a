"""Compile data-parallel and FSDP steps for eight H100s, and compare their collectives with those
of bf16 by hand.

Run it through `make check-gpu`.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.harness import tables
from benchmarks.harness.compiled_hlo import CompiledModule, Launch
from benchmarks.harness.deviceless import absent_devices, check_offline, deviceless_parser
from benchmarks.models import assorted, transformer
from benchmarks.models.transformer import Config, Params
from bf16lower import Policy, precision_lower

DEVICES = 8
SCANNED_LAYERS = 8  # XLA peels a loop's first and last trips to pipeline it.
CONFIG = Config(layers=3, width=2048, vocabulary=8192, batch=32 * DEVICES, length=128)
# Whether the weights are sharded, and whether the layers are a `scan`.
STEPS = {
    "data": (False, False),
    "FSDP": (True, False),
    "data-scan": (False, True),
    "FSDP-scan": (True, True),
}
# The default leaves the norms' gradients in f32. This policy sends all that bf16 by hand does.
EVERY_GRADIENT = Policy(min_collective_bytes=1024)
MOST_LAUNCHES = 2
# Which launches could have each property, and which have it.
PROPERTIES: dict[str, tuple[Callable[[Launch], bool], Callable[[Launch], bool]]] = {
    "asynchronous": (lambda _: True, lambda launch: launch.is_async),
    "under a matmul": (lambda _: True, lambda launch: launch.is_overlapped),
    "pipelined": (lambda launch: launch.trips > 1, lambda launch: launch.is_pipelined),
}
HEADING = ["step", "", "sent (KiB)", "launches", *PROPERTIES]


def loss(params: Params, batch: jax.Array, rows: NamedSharding) -> jax.Array:
    """A decoder that pins its activations to the batch axis, as FSDP by hand must."""

    def pin(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, rows)

    def block(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        h = assorted.rms_norm(p["norm1"], x)
        heads = (pin(h @ p[name]).reshape(*x.shape[:2], -1, CONFIG.head_size) for name in "qkv")
        x += pin(transformer.attend(*heads) @ p["out"])
        h = assorted.rms_norm(p["norm2"], x)
        return x + pin((jax.nn.silu(pin(h @ p["gate"])) * pin(h @ p["up"])) @ p["down"]), None

    x = pin(params["embedding"][batch[:, :-1]])
    if isinstance(params["blocks"], list):
        x = functools.reduce(lambda x, p: block(x, p)[0], params["blocks"], x)
    else:
        x, _ = lax.scan(jax.checkpoint(block), x, params["blocks"])
    logits = pin(assorted.rms_norm(params["norm"], x) @ params["head"])
    return assorted.classification_loss(logits, batch[:, 1:])


@functools.cache
def one_layer() -> Params:
    return jax.eval_shape(lambda: assorted.init_llama(dataclasses.replace(CONFIG, layers=1)))


def sharded_state(mesh: Mesh, is_fsdp: bool, is_scan: bool) -> Any:
    params, stacked = one_layer(), (SCANNED_LAYERS,) * is_scan
    blocks = jax.tree.map(lambda x: x.update(shape=stacked + x.shape[1:]), params["blocks"])
    params = params | {"blocks": blocks if is_scan else [blocks] * CONFIG.layers}

    def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_split = is_fsdp and x.size >= CONFIG.width**2
        spec = P(*[None] * (x.ndim - 2), "data") if is_split else P()
        return x.update(sharding=NamedSharding(mesh, spec))

    return jax.tree.map(placed, (params, jax.eval_shape(transformer.OPTIMIZER.init, params)))


def sent(launches: Iterable[Launch]) -> int:
    return sum(launch.sent_bytes for launch in launches)


def count(launches: Iterable[Launch]) -> int:
    return sum(launch.trips for launch in launches)


def row(step: str, way: str, launches: list[Launch]) -> list[str]:
    cells = [step, way, f"{sent(launches) / 2**10:,.0f}", str(count(launches))]
    for applies, holds in PROPERTIES.values():
        some = list(filter(applies, launches))
        cells.append(f"{sent(filter(holds, some)) / sent(some):.0%}" if some else "–")
    return cells


def checks(ours: list[Launch], by_hand: list[Launch], exact: int) -> Iterator[tuple[str, bool]]:
    """`exact` is the bytes of the small gradients that the policy sends in f32."""
    yield "sends no more than bf16 by hand", sent(ours) - exact // 2 <= sent(by_hand)
    yield (
        f"launches at most {MOST_LAUNCHES}× as many",
        count(ours) <= MOST_LAUNCHES * count(by_hand),
    )
    for word, (applies, holds) in PROPERTIES.items():
        for kind in ("gathers", "sums"):
            # In bytes left exposed, so that sending less never counts against either.
            mine, theirs = (
                sent(
                    one
                    for one in launches
                    if (one.op == "all-gather") == (kind == "gathers")
                    and applies(one)
                    and not holds(one)
                )
                for launches in (ours, by_hand)
            )
            yield f"has as much of its {kind} {word}", mine - exact <= theirs


def compare(name: str, mesh: Mesh, dump: Path | None, table: list[list[str]]) -> list[str]:
    """Add a step's rows, and return the checks that it fails."""
    state, rows = sharded_state(mesh, *STEPS[name]), NamedSharding(mesh, P("data"))
    batch = jax.ShapeDtypeStruct((CONFIG.batch, CONFIG.length + 1), np.int32, sharding=rows)
    shardings = (*jax.tree.map(lambda x: x.sharding, state), NamedSharding(mesh, P()))
    options: dict[str, Any] = {"donate_argnums": (0, 1), "out_shardings": shardings}
    model = functools.partial(loss, rows=rows)

    def traffic(way: str, step: Any) -> list[Launch]:
        text = step.lower(*state, batch).compile().as_text()
        if dump:
            (dump / f"{name}-{way.replace(' ', '-')}.hlo").write_text(text)
        found = list(CompiledModule(text).launches())
        tables.add(table, *row(name, way, found))
        return found

    by_hand = jax.jit(transformer.train_step(transformer.by_hand(model)), **options)
    theirs, failed = traffic("bf16 by hand", by_hand), []
    for way, policy in (("bf16lower", Policy()), ("every gradient", EVERY_GRADIENT)):
        ours = traffic(way, precision_lower(transformer.train_step(model), policy, **options))
        norms = sum(4 * x.size for x in jax.tree.leaves(state[0]) if x.size < CONFIG.width**2)
        small = norms if 4 * CONFIG.width < policy.min_collective_bytes else 0
        results = checks(ours, theirs, small * 2 * (DEVICES - 1) // DEVICES)
        failed += [f"{name}, {way}: {claim}" for claim, holds in results if not holds]
    return failed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.set_defaults(target="gpu")
    options = parser.parse_args(arguments)
    check_offline(parser, options)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_optimization_level", "O1")  # Or XLA pipelines no collective.
    devices = absent_devices("gpu", options.gpu_spec, DEVICES)
    mesh = Mesh(np.array(devices), ("data",))
    rows = [HEADING]
    failed = [claim for name in options.only for claim in compare(name, mesh, options.dump, rows)]
    tables.show(rows, machine=tables.compiled_for(f"{DEVICES} × {devices[0].device_kind}"))
    return tables.exit_status(failed)


if __name__ == "__main__":
    sys.exit(main())
