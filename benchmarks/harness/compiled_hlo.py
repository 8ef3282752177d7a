"""Read facts off the optimized HLO text of a GPU or TPU executable."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")
_LIBRARY_MATMUL = re.compile(r'custom_call_target="__(cublas\$|cudnn\$conv)')
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


def group_size(attributes: str) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(iota[1])
    by_axes = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes)
    if by_axes is None:
        raise ValueError(f"These replica groups are in an unknown form: {attributes}")
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", by_axes[1]))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", by_axes[2])
    return math.prod(int(part or sizes[name]) for name, part in axes)


class Array(NamedTuple):
    """The type of one operand or result."""

    dtype: str
    elements: int

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8

    @property
    def bytes(self) -> int:
        return self.elements * self.bits // 8


@dataclass(frozen=True, eq=False)
class Instruction:
    """One line of HLO, with its operands resolved."""

    opcode: str
    results: tuple[Array, ...]
    operands: tuple["Instruction", ...]
    attributes: str

    @property
    def inputs(self) -> list[Array]:
        return [array for operand in self.operands for array in operand.results]

    @property
    def is_matmul(self) -> bool:
        return self.opcode in ("dot", "convolution") or bool(
            _LIBRARY_MATMUL.search(self.attributes)
        )

    @property
    def is_collective(self) -> bool:
        return self.opcode.removesuffix("-start") in _COLLECTIVES

    @property
    def sent_bytes(self) -> int:
        """What one device sends in this collective. An all-reduce counts as a ring."""
        op, given = self.opcode.removesuffix("-start"), sum(array.bytes for array in self.inputs)
        if op == "collective-permute":
            return given
        devices = group_size(self.attributes)
        return (
            given * (devices - 1) * {"all-reduce": 2, "all-gather": devices}.get(op, 1) // devices
        )

    @property
    def is_highest(self) -> bool:
        return bool(re.search(r"operand_precision\W+highest", self.attributes, re.IGNORECASE))


@dataclass(frozen=True)
class Launch:
    """A collective in its place in the schedule."""

    op: str
    trips: int
    sent_bytes: int  # By one device, over all trips.
    is_async: bool
    is_overlapped: bool  # A matmul or a loop runs between its start and its end.
    is_pipelined: bool  # XLA moved it to another trip of its loop.


class CompiledModule:
    """An executable's text, by computation."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                known = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif self.computations and (match := _INSTRUCTION.match(line)):
                name, types, opcode, operands, attributes = match.groups("")
                results = tuple(
                    Array(dtype, math.prod(map(int, filter(None, sizes.split(",")))))
                    for dtype, sizes in _ARRAY.findall(types)
                )
                inputs = tuple(known[operand] for operand in re.findall(r"%([\w.-]+)", operands))
                known[name] = Instruction(opcode, results, inputs, attributes)

    def __iter__(self) -> Iterator[Instruction]:
        for computation in self.computations.values():
            yield from computation.values()

    def collectives(self) -> list[Instruction]:
        """The TPU's compiler repeats one in each kernel of a chain that it runs alongside."""
        found: dict[object, Instruction] = {}
        for one in self:
            if one.is_collective:
                chain = re.search(r'chain_id="\d+"', one.attributes)
                found.setdefault(chain[0] if chain else one, one)
        return list(found.values())

    def schedules(self) -> Iterator[tuple[list[Instruction], int]]:
        """The entry and each body that it runs, in their order of execution, with their trips."""
        pending = [(self.entry, 1)]
        while pending:
            name, trips = pending.pop()
            schedule = []
            for one in self.computations[name].values():
                if one.opcode in ("while", "call"):
                    callee = re.findall(r"(?:body|to_apply)=%([\w.-]+)", one.attributes)[0]
                    counts = re.findall(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
                    pending.append((callee, trips * math.prod(map(int, counts))))
                if one.opcode not in _VIEWS:
                    schedule.append(one)
            yield schedule, trips

    def inside(self, kernel: Instruction) -> Iterator[Instruction]:
        """`kernel`, and whatever is fused into it."""
        yield kernel
        for callee in re.findall(r"calls=%([\w.-]+)", kernel.attributes):
            for one in self.computations[callee].values():
                yield from self.inside(one)

    def loops_and_stalls(self) -> tuple[int, int]:
        """How many loops it has, and how many things make one wait: collectives and branches in
        them, and conditions that the compiler cannot count."""
        loops, (_, *bodies) = [one for one in self if one.opcode == "while"], self.schedules()
        inner = (op for schedule, _ in bodies for one in schedule for op in self.inside(one))
        stalls = sum(op.is_collective or op.opcode == "conditional" for op in inner)
        return len(loops), stalls + sum("known_trip_count" not in one.attributes for one in loops)

    def launches(self) -> Iterator[Launch]:
        """Each kernel that holds a collective."""
        for schedule, trips in self.schedules():
            for index, kernel in enumerate(schedule):
                if kernel.opcode.endswith("-done"):
                    continue
                ends = (n for n, one in enumerate(schedule) if kernel in one.operands)
                is_async = kernel.opcode.endswith("-start")
                meanwhile = schedule[index + 1 : next(ends, None)] if is_async else []
                work = [op for one in meanwhile for op in self.inside(one)]
                for op in self.inside(kernel):
                    if op.is_collective:
                        yield Launch(
                            op=op.opcode.removesuffix("-start"),
                            trips=trips,
                            sent_bytes=trips * op.sent_bytes,
                            is_async=is_async,
                            is_overlapped=any(
                                one.is_matmul or one.opcode == "while" for one in work
                            ),
                            is_pipelined='"is_pipelined":true' in op.attributes,
                        )

    def bytes_accessed(self) -> int:
        """The operands and results of every kernel, with loop trips included."""
        total = 0
        for schedule, trips in self.schedules():
            for one in schedule:
                if one.opcode.endswith("-start"):
                    total += trips * sum(array.bytes for array in one.inputs)
                elif one.opcode.endswith("-done"):
                    total += trips * sum(array.bytes for array in one.results)
                elif one.opcode not in ("while", "call"):
                    total += trips * sum(array.bytes for array in (*one.inputs, *one.results))
        return total
