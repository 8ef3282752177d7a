"""Compile a kernel's routines for this process, each once.

A routine takes an instruction set, and then tuples of any depth. Integers, `Value`s and pointers
in them are passed as it runs, so one compiled routine serves every size. All else is built in.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax import tree_util
from llvmlite import binding, ir

from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    ADDRESS,
    VOID,
    Pointer,
    Value,
    builder,
    call,
    constant,
)

_lock = threading.RLock()


@dataclass(frozen=True)
class Passed:
    """Stands for an argument that is passed at run time: an integer, or a pointer to `dtype`."""

    dtype: str = ""


@dataclass(frozen=True)
class Routine:
    """A function, with all that its machine code depends on."""

    body: Callable[..., None]
    instructions: InstructionSet
    structure: Any
    leaves: tuple[Hashable, ...]

    @classmethod
    def of(
        cls, body: Callable[..., None], instructions: InstructionSet, arguments: Sequence[Any]
    ) -> tuple[Routine, list[Any]]:
        """With the arguments that are to be passed."""
        leaves, structure = tree_util.tree_flatten(tuple(arguments))
        kinds = tuple(map(_kind, leaves))
        passed = [
            leaf for leaf, kind in zip(leaves, kinds, strict=True) if isinstance(kind, Passed)
        ]
        return cls(body, instructions, structure, kinds), passed

    def __str__(self) -> str:
        """The same in every process."""
        name = f"{self.body.__module__}.{self.body.__qualname__}"
        return f"{name} {self.instructions} {self.structure} {self.leaves}"

    def module(self) -> ir.Module:
        """Its one function takes an array of the passed arguments, each in 64 bits."""
        with function(self.instructions) as (module, words):
            slots = iter(range(len(self.leaves)))

            def read(leaf: Hashable) -> Any:
                if not isinstance(leaf, Passed):
                    return leaf
                return words.follow(next(slots), leaf.dtype) if leaf.dtype else words[next(slots)]

            self.body(self.instructions, *self.structure.unflatten(map(read, self.leaves)))
        return module

    @property
    def address(self) -> int:
        with _lock:
            return _address(self)


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Value) or type(leaf) is int:
        return Passed()
    return Passed(leaf.dtype) if isinstance(getattr(leaf, "dtype", None), str) else leaf


@functools.cache
def _address(routine: Routine) -> int:
    return load(routine.module(), routine.instructions)


def routine(body: Callable[..., None]) -> Callable[..., None]:
    """Calling `body` in a kernel then emits a call, and not its own code again."""

    @functools.wraps(body)
    def emit_call(instructions: InstructionSet, *arguments: Any) -> None:
        called, passed = Routine.of(body, instructions, arguments)
        words = Pointer.on_stack("i64", len(passed))
        for slot, each in enumerate(passed):
            words[slot] = each.address if isinstance(each, Pointer) else constant(each)
        call(Pointer.at(called.address), VOID, words)

    return emit_call


@contextlib.contextmanager
def function(instructions: InstructionSet) -> Iterator[tuple[ir.Module, Pointer]]:
    """Emit a module's one function. It takes a pointer and returns null, as XLA's handlers do."""
    module = ir.Module()
    module.features = instructions.features
    made = ir.Function(module, ir.FunctionType(ADDRESS, [ADDRESS]), "kernel")
    made.attributes.add("nounwind")
    emit, first = ir.IRBuilder(made.append_basic_block()), made.append_basic_block()
    emit.branch(first)
    emit.position_at_end(first)
    token = builder.set(emit)
    try:
        yield module, Pointer(made.args[0], "i64")
    finally:
        builder.reset(token)
    emit.ret(ir.Constant(ADDRESS, None))


def machine(instructions: InstructionSet) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in instructions.features)
    target = binding.Target.from_default_triple()
    return target.create_target_machine("x86-64-v3", features, opt=2, jit=True)


def optimized(module: ir.Module, target: Any) -> Any:
    """The loops are unrolled and vectorized as written, so few passes are needed."""
    parsed = binding.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = target.triple, str(target.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    for name in ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg"):
        getattr(passes, f"add_{name}_pass")()
    passes.run(parsed, binding.create_pass_builder(target, binding.PipelineTuningOptions()))
    return parsed


def load(module: ir.Module, instructions: InstructionSet) -> int:
    """Compile what `function` has emitted, and return its address."""
    with _lock:
        target = machine(instructions)
        engine = binding.create_mcjit_compiler(optimized(module, target), target)
        engine.finalize_object()
        address = int(engine.get_function_address("kernel"))
        engine.detach()  # It owns the code, which an executable may call until the process ends.
        return address
