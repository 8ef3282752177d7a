"""--bf16-store-state: hold a train step's f32 state in bf16 between calls."""

from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.decisions import PassError, Reason
from bf16lower_passes.declarations import StoreState
from bf16lower_passes.ir.nodes import Node, Place
from bf16lower_passes.ir.op_table import MOVEMENT
from bf16lower_passes.ir.walks import downstream, with_roles
from bf16lower_passes.rewrites.noise import Noise
from bf16lower_passes.rewrites.retype import marked_cast


def run(program: Program, options: StoreState) -> None:
    casts: dict[Node, str] = {}
    found = [(entry, _pairs(program, entry, options.state)) for entry in program.entries]
    for entry, pairs in found:
        casts |= _store(program, entry, pairs)
    if casts:
        noise = Noise(program, options.seed, casts)
        for number, (cast, name) in enumerate(casts.items()):
            noise.replace(cast, ("stored", name, number), ())
    elif not any(pairs for _, pairs in found):
        text = "no f32 argument of rank 1 or more is donated or named, so no state is stored"
        remedy = "name the state's arguments with state=0,1"
        program.record("warning", None, Reason("no-state", text, remedy))


def _pairs(program: Program, entry: Entry, named: tuple[int, ...] | None) -> dict[int, int]:
    """The result of each argument that holds state. Scalars, such as hyperparameters, stay f32."""
    arguments = entry.body.arguments
    aliases = entry.aliases()
    chosen = tuple(sorted(entry.donated())) if named is None else named
    pieces = [p for p in program.analysis(State, "f32", chosen).pieces if p.entry is entry]
    updated = {p.argument: p.result for p in reversed(pieces) if p.value.dtype == "f32"}
    pairs = {}
    for number in chosen:
        argument = arguments[number]
        if argument.dtype != "f32" or not argument.shape:
            continue
        same = downstream([argument], with_roles(MOVEMENT))
        like = [i for i, r in enumerate(entry.results) if r.handle.type == argument.handle.type]
        unchanged = next((index for index in like if entry.results[index] in same), None)
        result = aliases.get(number, updated.get(number, unchanged))
        if result is not None:
            pairs[number] = result
        elif named is not None:
            raise PassError(
                f"state names argument {number}, but no result of @{entry.name} is its update; "
                "name only the arguments that the step returns, updated."
            )
    return pairs


def _store(program: Program, entry: Entry, pairs: dict[int, int]) -> dict[Node, str]:
    """Returns the new casts to bf16, with their state's names."""
    terminator = entry.body.terminator
    for number in pairs:
        argument = entry.body.arguments[number]
        users = list(argument.users)
        program.set_dtype(argument, "bf16")
        program.replace(
            argument, marked_cast(program, Place.after(argument), argument, "f32"), users
        )
    casts = {}
    for result, number in {result: number for number, result in pairs.items()}.items():
        value, name = entry.results[result], entry.argument_path(number)
        reason = Reason("state", "it is now bf16, rounded stochastically")
        program.record("stored", value.producer, reason, path=name)
        cast = program.convert(Place.before(terminator), value, "bf16")
        program.set_input(terminator, result, cast)
        casts[cast.producer] = name
    if pairs:
        program.update_signature(entry.body)
    return casts
