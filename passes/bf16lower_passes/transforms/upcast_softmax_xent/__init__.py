"""--bf16-upcast-softmax-xent: compute softmax, losses and other fragile 16-bit code in f32."""

from collections.abc import Iterator

from bf16lower_passes.analysis.program import Keep, Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.declarations import UpcastSoftmaxXent
from bf16lower_passes.ir.contraction import is_convolution
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import HALF, MOVEMENT, Role
from bf16lower_passes.ir.walks import readers, upstream
from bf16lower_passes.rewrites.retype import trim_movement, widen
from bf16lower_passes.sensitivity import fragility
from bf16lower_passes.transforms.upcast_softmax_xent import uniform_draws
from bf16lower_passes.transforms.upcast_softmax_xent.fragile_region import Growth
from bf16lower_passes.transforms.upcast_softmax_xent.tiled_logits import tile_logits

_EXACT = MOVEMENT | {Role.SELECT, Role.CAST, Role.EXTREME, Role.CONTRACTION}


def run(program: Program, options: UpcastSoftmaxXent) -> None:
    for dtype in sorted(HALF):
        if program.has_dtype({dtype}):
            _upcast(program, dtype, options)
    tile_logits(program, options.target, Keep(program, options.keep))


def _upcast(program: Program, dtype: str, options: UpcastSoftmaxXent) -> None:
    sensitive = fragility.sensitive_ops(program, dtype)
    accumulating = fragility.accumulating_ops(program, dtype)
    if not sensitive and not accumulating:
        return
    keep = Keep(program, options.keep)
    # The rounding pass widens an update, and keeps its carries and tables in bf16.
    barred = {value.producer for value in program.analysis(State, "bf16", options.state).path}
    growth = Growth(program, dtype, lambda node: node not in barred and not keep.covers(node))
    growth.add_sensitive(sensitive)
    if options.target == "gpu":  # There an f32 result makes the whole convolution f32.
        barred.update(filter(is_convolution, program.with_role(Role.CONTRACTION)))
    growth.add_accumulating(accumulating)
    reasons = accumulating | sensitive
    for node in reasons:
        if why := keep.reason(node):
            program.record("kept", node, why, remedy="take it out of keep or keep_f32")
    draws = _draws_under_logs(program, growth.nodes)
    if options.widen_results:
        _return_as_f32(program, growth.nodes, dtype)
        program.in_order()
    trim_movement(growth.nodes)
    widened: set[Node] = set()
    for region in _connected(growth.nodes, dtype):
        if _gains(region, dtype):
            first = min(region, key=lambda n: (n not in sensitive, n not in reasons, n.order))
            program.record("widened", first, reasons.get(first, "it leads to a fragile op"))
            widened |= region
    widen(program, widened, dtype)
    for subtraction, bits in draws.items():
        uniform_draws.refine(program, subtraction, bits, dtype)


def _draws_under_logs(program: Program, nodes: set[Node]) -> dict[Node, Value]:
    logs = [node.output for node in nodes if node.name in ("log", "log_plus_one")]
    feeding = {value.producer for value in upstream(logs, lambda node, _: node in nodes)} & nodes
    found = {node: uniform_draws.random_bits_behind(program, node) for node in feeding}
    return {node: bits for node, bits in found.items() if bits is not None}


def _return_as_f32(program: Program, nodes: set[Node], dtype: str) -> None:
    for entry in program.entries:
        numbers = range(len(entry.body.arguments))
        aliases = (entry.attribute("arg_attrs", n, "tf.aliasing_output") for n in numbers)
        aliased = {alias.value for alias in aliases if alias is not None}
        for index, value in enumerate(list(entry.results)):
            if value.dtype == dtype and value.producer in nodes and index not in aliased:
                wide = program.convert(Place.before(entry.body.terminator), value, "f32")
                program.set_input(entry.body.terminator, index, wide)
                program.update_signature(entry.body)
                nodes.add(wide.producer)


def _connected(nodes: set[Node], dtype: str) -> Iterator[set[Node]]:
    left = set(nodes)
    for start in sorted(nodes, key=lambda node: node.order):
        if start in left:
            left.remove(start)
            region = [start]
            for node in region:
                for neighbour in _neighbours(node, dtype):
                    if neighbour in left:
                        left.remove(neighbour)
                        region.append(neighbour)
            yield set(region)


def _neighbours(node: Node, dtype: str) -> list[Node]:
    inputs = [] if node.role is Role.CONTRACTION else node.data
    users = readers(node) if node.output.dtype == dtype else []
    before = [value.producer for value in inputs if value.dtype == dtype]
    return before + [user for user in users if user.role is not Role.CONTRACTION]


def _gains(region: set[Node], dtype: str) -> bool:
    """Whether widening a region saves any rounding."""
    if any(node.role not in _EXACT for node in region):
        return True
    rounds = any(
        n.role in (Role.CAST, Role.CONTRACTION) and n.output.dtype == dtype for n in region
    )
    return rounds and any(n.role is Role.CAST and n.output.dtype != dtype for n in region)
