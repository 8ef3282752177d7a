"""Slice and reshape a stored result in bf16, and widen only what comes of that."""

from collections.abc import Iterable

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value, is_edge, with_dtype
from bf16lower_passes.rewrites.retype import marked_cast

_VIEWS = ("slice", "reshape", "transpose")


def widen_late(program: Program, stored: Iterable[Value]) -> None:
    pending: list[Node] = [user for value in stored for user in value.users if is_edge(user)]
    while pending:
        cast = pending.pop()
        for view in [user for user in cast.output.users if user.name in _VIEWS]:
            place = Place.before(view)
            narrow = program.clone(place, view, cast.inputs, [with_dtype(view.output, "bf16")])
            wide = marked_cast(program, place, narrow.output, "f32")
            program.replace(view.output, wide)
            program.erase(view)
            pending.append(wide.producer)
        program.erase_unused([cast.output])
