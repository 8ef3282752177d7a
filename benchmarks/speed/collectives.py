"""The bytes and the time of a sum between two processes, and the bytes of sharded models.

    python -m benchmarks.speed.collectives               # on loopback, and on a 1 Gbit/s link
    python -m benchmarks.speed.collectives --models      # in the compiled HLO, on 8 CPU devices

The processes run in network namespaces that have no name, and so vanish with them. That needs
Linux, `unshare`, `nsenter`, `ip` and `tc`. Without them only loopback is measured, and its
counter then includes the machine's other traffic.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.harness import tables
from benchmarks.harness.timing import race, side_by_side
from benchmarks.models.sharded_models import LAYOUTS, sharded_model, wire_bytes
from bf16lower import precision_lower

MIB = 2**20
SAME_COMMAND = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
LINK, ADDRESSES = "wire", ("10.0.0.1", "10.0.0.2")
SLOW_LINK = "tbf rate 1gbit burst 256kb latency 50ms"


def compare_models() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    rows = [["layout", "f32", "bf16lower", "ratio", "gradient error"]]
    for layout in LAYOUTS:
        model = sharded_model(layout)
        sent, gradients = [], []
        for wrap in (jax.jit, precision_lower):
            compiled = wrap(model.gradient).lower(model.params, model.tokens).compile()
            sent.append(wire_bytes(compiled.as_text()).total() / MIB)
            leaves = jax.tree.leaves(compiled(model.params, model.tokens))
            gradients.append(np.concatenate([np.ravel(leaf) for leaf in leaves]))
        error = np.linalg.norm(gradients[1] - gradients[0]) / np.linalg.norm(gradients[0])
        sizes = (f"{size:.2f} MiB" for size in sent)
        tables.add(rows, layout, *sizes, f"{sent[1] / sent[0]:.2f}", f"{error:.2%}")
    tables.show(rows)


def bytes_sent(interface: str) -> int:
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise LookupError(f"There is no network interface {interface}.")


def work(options: argparse.Namespace) -> None:
    address = options.coordinator
    jax.distributed.initialize(
        address, 2, options.worker, None, "deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    mine = np.random.default_rng(options.worker).normal(size=options.mib * MIB // 4)
    sharding = NamedSharding(mesh, P("data"))
    x = jax.make_array_from_process_local_data(sharding, mine.astype(np.float32))

    def summing(dtype: type) -> Callable[[jax.Array], jax.Array]:
        def total(x: jax.Array) -> jax.Array:
            return jax.lax.psum(x.astype(dtype), "data").astype(jnp.float32)

        return jax.shard_map(total, mesh=mesh, in_specs=P("data"), out_specs=P())

    steps: dict[str, Callable[[jax.Array], jax.Array]] = {
        "f32 psum": jax.jit(summing(jnp.float32)),
        "bf16 psum": jax.jit(summing(jnp.bfloat16)),
        "bf16lower": precision_lower(summing(jnp.float32)),
    }
    timings = race({name: lambda f=f: f(x) for name, f in steps.items()}, rounds=options.rounds)
    senders = 2 if options.interface == "lo" else 1
    sent, totals, calls = {}, {}, 4
    for name, step in steps.items():
        time.sleep(0.2)  # For the last call's bytes to leave the queue, on both sides.
        before = bytes_sent(options.interface)
        time.sleep(0.2)
        for _ in range(calls):
            totals[name] = np.asarray(step(x).addressable_data(0))
        time.sleep(0.1)
        sent[name] = (bytes_sent(options.interface) - before) / calls / senders
    exact, most = totals["f32 psum"], sent["f32 psum"]
    columns = {
        "each sends": {name: f"{n / MIB:.1f} MiB ({n / most:.2f}×)" for name, n in sent.items()},
        "error": {
            name: f"{np.linalg.norm(total - exact) / np.linalg.norm(exact):.2%}"
            for name, total in totals.items()
        },
    }
    if options.worker == 0:
        tables.show(side_by_side(timings, columns))


@contextlib.contextmanager
def slow_link() -> Iterator[list[list[str]]]:
    """Join this namespace to a new one. Yields the command prefix that runs on each side."""
    script = ["unshare", "--net", "sh", "-c", "echo && cat"]  # It lasts until its input closes.
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        pair = f"ip link add {LINK} type veth peer name {LINK} netns {holder.pid}"
        subprocess.run(pair.split(), check=True)
        prefixes = []
        for side, address in zip(
            ([], ["nsenter", f"-t{holder.pid}", "-n"]), ADDRESSES, strict=True
        ):
            for command in (
                "ip link set lo up",
                f"ip address add {address}/24 dev {LINK}",
                f"ip link set {LINK} up",
                f"tc qdisc add dev {LINK} root {SLOW_LINK}",
            ):
                subprocess.run([*side, *command.split()], check=True)
            prefixes.append(side + named(address))
        yield prefixes


def named(address: str) -> list[str]:
    """A command prefix that gives a process a host name of its own, on which gloo listens."""
    return ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', address]


def run_workers(prefixes: Sequence[list[str]], host: str, interface: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        coordinator = f"{host}:{probe.getsockname()[1]}"
    command = [
        *SAME_COMMAND,
        f"--coordinator={coordinator}",
        f"--interface={interface}",
    ]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    workers = [
        subprocess.Popen([*prefix, *command, f"--worker={number}"], env=environment)
        for number, prefix in enumerate(prefixes)
    ]
    try:
        while not any(codes := [worker.poll() for worker in workers]) and None in codes:
            time.sleep(0.2)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def run_isolated() -> int:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print("On loopback:", flush=True)
    failed = run_workers([named("127.0.0.1")] * 2, "127.0.0.1", "lo")
    try:
        with slow_link() as prefixes:
            print("On a link of 1 Gbit/s:", flush=True)
            return failed or run_workers(prefixes, ADDRESSES[0], LINK)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"This machine cannot make the 1 Gbit/s link: {error}")
        return failed


def can_isolate() -> bool:
    try:
        return subprocess.run([*ISOLATED, "ip", "link"], capture_output=True).returncode == 0
    except OSError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", action="store_true", help="count a sharded transformer's bytes")
    parser.add_argument("--mib", type=int, default=32, help="what each process contributes")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--interface", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.models:
        compare_models()
    elif options.worker is not None:
        work(options)
    elif options.isolated:
        return run_isolated()
    elif can_isolate():
        return subprocess.run([*ISOLATED, *SAME_COMMAND, "--isolated"]).returncode
    else:
        print("This machine allows no network namespaces. On its own loopback:", flush=True)
        return run_workers([[], []], "127.0.0.1", "lo")
    return 0


if __name__ == "__main__":
    sys.exit(main())
