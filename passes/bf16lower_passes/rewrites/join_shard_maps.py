"""Make one `shard_map` of the two that its gradient has, so that saved values need not leave it."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from bf16lower_passes.analysis.memory.steps import nested_in, operands_of, results_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.shardings import CONSTRAINTS, MANUAL, per_value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.copies import copy_ops
from bf16lower_passes.rewrites.tiling.rows import with_ops_between
from bf16lower_passes.rewrites.tiling.splitting import owner_of

_JOINED = Reason("shard-maps-joined", "its forward and backward passes now share one shard_map")
_ATTRIBUTES = {"in_shardings", "out_shardings", "manual_axes"}


@exact(Rewrite.JOINED_SHARD_MAPS)
def join_with_backward(program: Program, body: Block) -> bool:
    """If `body` is that of a `shard_map` whose results go straight into another, join the two."""
    first = body.owner
    if first is None or first.name != MANUAL:
        return False
    views = walk(
        results_of(program, first), lambda v: [u.output for u in v.users if u.name in CONSTRAINTS]
    )
    links = [user for value in views for user in value.users if user.name == MANUAL]
    readers = sorted((owner_of(program, link) for link in links), key=program.rank)
    second = max(readers, key=readers.count, default=None)
    if second is None or second.block is not first.block or readers.count(second) < 2:
        return False
    if not any(node.role is Role.CONTRACTION for node in nested_in(program, second)):
        return False  # It only sends what the first has computed.
    _drop_constraints(program, first)
    if not _agree(program, first, second):
        return False
    members, followers = with_ops_between(program, first.block, {first, second})
    if len(members) > 2:
        return False
    program.record("rewritten", first, _JOINED)
    _join(program, first, second, followers)
    return True


def _drop_constraints(program: Program, node: Node) -> None:
    """Under explicit mesh axes, each result is told again the sharding that it has."""
    for value, sharding in zip(results_of(program, node), _shardings(node, "out"), strict=True):
        while same := [
            u for u in value.users if u.name in CONSTRAINTS and u.attribute("sharding") == sharding
        ]:
            program.replace(same[0].output, value)
            program.erase(same[0])


def _shardings(node: Node, side: str) -> list[ir.Attribute]:
    return per_value(node.attribute(f"{side}_shardings"))


def _agree(program: Program, first: Node, second: Node) -> bool:
    made = dict(zip(results_of(program, first), _shardings(first, "out"), strict=True))
    read = list(zip(operands_of(program, second), _shardings(second, "in"), strict=True))
    return (
        all(set(node.op.attributes) == _ATTRIBUTES for node in (first, second))
        and first.attribute("manual_axes") == second.attribute("manual_axes")
        and all(made.get(value, sharding) == sharding for value, sharding in read)
        and all(value.dtype for value in (*made, *dict(read)))  # JAX wants a token to come first.
    )


def _join(program: Program, first: Node, second: Node, followers: list[Node]) -> None:
    both, place = (first, second), Place.before(second)
    inner: dict[Value, Value] = {}  # From each result to the same, as its body has it.
    inputs: dict[tuple[Value, ir.Attribute], list[Value]] = {}  # With the arguments that are it.
    outputs: dict[Value, ir.Attribute] = {}
    handed: dict[Value, Value] = {}
    for node in both:
        (body,) = node.regions
        given = zip(operands_of(program, node), _shardings(node, "in"), strict=True)
        for (value, sharding), argument in zip(given, body.arguments, strict=True):
            if value in inner:
                handed[argument] = inner[value]
            else:
                inputs.setdefault((value, sharding), []).append(argument)
        results = results_of(program, node)
        inner.update(zip(results, operands_of(program, body.terminator), strict=True))
        for value, sharding in zip(results, _shardings(node, "out"), strict=True):
            if any(user not in second.links for user in value.users):
                outputs[value] = sharding

    def build(inside: Place, arguments: list[Value]) -> list[Value]:
        pairs = zip(inputs.values(), arguments, strict=True)
        copies = {old: new for olds, new in pairs for old in olds}
        copy_ops(program, inside, program.ops_of(first.regions[0])[:-1], copies)
        copies |= {argument: copies[value] for argument, value in handed.items()}
        copy_ops(program, inside, program.ops_of(second.regions[0])[:-1], copies)
        return [copies[inner[value]] for value in outputs]

    attributes = {
        "in_shardings": sdy.TensorShardingPerValueAttr.get([sharding for _, sharding in inputs]),
        "out_shardings": sdy.TensorShardingPerValueAttr.get(list(outputs.values())),
        "manual_axes": first.attribute("manual_axes"),
    }
    operands, types = [value for value, _ in inputs], [value.handle.type for value in outputs]
    local = [arguments[0].handle.type for arguments in inputs.values()]
    joined = program.create_with_bodies(
        place, MANUAL, operands, types, attributes, [(local, build)]
    )
    for value, new in zip(outputs, joined, strict=True):
        program.replace(value, new, [user for user in value.users if user not in second.links])
    for node in followers:
        program.move_before(node, second)
    program.erase(second)
    program.erase(first)
