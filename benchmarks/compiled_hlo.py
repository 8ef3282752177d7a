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


class Array(NamedTuple):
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
    def is_highest(self) -> bool:
        return bool(re.search(r"operand_precision\W+highest", self.attributes, re.IGNORECASE))


class CompiledModule:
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

    def bytes_accessed(self) -> int:
        """The operands and results of every kernel, with loop trips included."""
        total = 0
        pending = [(self.entry, 1)]
        while pending:
            name, trips = pending.pop()
            for one in self.computations[name].values():
                if one.opcode in ("while", "call"):
                    callee = re.findall(r"(?:body|to_apply)=%([\w.-]+)", one.attributes)[0]
                    counts = re.findall(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
                    pending.append((callee, trips * math.prod(map(int, counts))))
                elif one.opcode.endswith("-start"):
                    total += trips * sum(array.bytes for array in one.inputs)
                elif one.opcode.endswith("-done"):
                    total += trips * sum(array.bytes for array in one.results)
                elif one.opcode not in _VIEWS:
                    total += trips * sum(array.bytes for array in (*one.inputs, *one.results))
        return total
