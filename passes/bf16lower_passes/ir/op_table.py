"""What each op is, as far as precision goes. An op that is not listed is passed through."""

from __future__ import annotations

import functools
import re
from typing import ClassVar

from bf16lower_kernels.native import TARGET_PREFIX
from bf16lower_passes.formats import FORMATS


class Role:
    """A family of ops that treat rounding errors alike.

    It is no `Enum`, whose members take several times as long to look up, for every op.
    """

    LAYOUT: ClassVar[Role]  # The same elements, arranged differently or repeated.
    EXTRACT: ClassVar[Role]  # Some of the elements.
    ASSEMBLE: ClassVar[Role]  # The elements of several arrays.
    LINK: ClassVar[Role]  # A value crossing into or out of a region, a barrier or a call.
    SELECT: ClassVar[Role]
    CAST: ClassVar[Role]
    ARITHMETIC: ClassVar[Role]
    FUNCTION: ClassVar[Role]  # Any other elementwise function.
    EXPONENTIAL: ClassVar[Role]  # Turns an absolute error into a relative one, or the reverse.
    PERIODIC: ClassVar[Role]
    COMPARE: ClassVar[Role]
    SUM: ClassVar[Role]
    SCATTER_ADD: ClassVar[Role]
    SCATTER_MULTIPLY: ClassVar[Role]
    EXTREME: ClassVar[Role]  # A maximum or minimum over axes.
    CONTRACTION: ClassVar[Role]
    FACTORIZATION: ClassVar[Role]  # Or a solve.
    KERNEL: ClassVar[Role]  # Compiled elsewhere, for the dtypes that it has.
    COLLECTIVE_SUM: ClassVar[Role]
    COLLECTIVE_MOVE: ClassVar[Role]
    COLLECTIVE_OTHER: ClassVar[Role]
    CONSTANT: ClassVar[Role]
    BUFFER: ClassVar[Role]  # Uninitialized memory.
    IOTA: ClassVar[Role]
    ARGUMENT: ClassVar[Role]
    OTHER: ClassVar[Role]

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"Role.{self._name}"


for _name in Role.__annotations__:
    setattr(Role, _name, Role(_name))

_OPS = {
    Role.LAYOUT: """reshape transpose broadcast broadcast_in_dim reverse dynamic_reshape
        dynamic_broadcast_in_dim sdy.sharding_constraint sdy.reshard mhlo.copy""",
    Role.EXTRACT: "slice dynamic_slice real_dynamic_slice gather dynamic_gather",
    Role.ASSEMBLE: "concatenate pad dynamic_pad dynamic_update_slice",
    Role.SELECT: "select",
    Role.CAST: "convert",
    Role.ARITHMETIC: """add subtract multiply divide negate maximum minimum clamp remainder
        floor ceil round_nearest_even round_nearest_afz chlo.square""",
    Role.FUNCTION: """abs sign sqrt rsqrt cbrt power tanh logistic atan2 chlo.erf
        chlo.erfc chlo.erf_inv chlo.sinh chlo.cosh chlo.asin chlo.acos chlo.atan chlo.asinh
        chlo.acosh chlo.atanh""",
    Role.EXPONENTIAL: """exponential exponential_minus_one log log_plus_one chlo.lgamma
        chlo.digamma""",
    Role.PERIODIC: "sine cosine tan chlo.tan",
    Role.COMPARE: "compare is_finite",
    Role.CONTRACTION: "dot dot_general convolution dynamic_conv chlo.ragged_dot",
    Role.FACTORIZATION: "cholesky triangular_solve",
    Role.COLLECTIVE_MOVE: "all_gather all_to_all collective_permute",
    Role.CONSTANT: "constant sdy.constant",
    Role.IOTA: "iota dynamic_iota",
}
ROLES = {name: role for role, names in _OPS.items() for name in names.split()}

# These take their role from the one op in their body; None stands for any other body.
ROLES_BY_COMBINER: dict[str, dict[str | None, Role]] = {
    "reduce": {
        "add": Role.SUM,
        "multiply": Role.SUM,
        "maximum": Role.EXTREME,
        "minimum": Role.EXTREME,
    },
    "reduce_window": {"add": Role.SUM, "multiply": Role.SUM},
    "scatter": {
        "add": Role.SCATTER_ADD,
        "subtract": Role.SCATTER_ADD,
        "multiply": Role.SCATTER_MULTIPLY,
        "set": Role.ASSEMBLE,
    },
    "all_reduce": {"add": Role.COLLECTIVE_SUM, None: Role.COLLECTIVE_OTHER},
    "reduce_scatter": {"add": Role.COLLECTIVE_SUM, None: Role.COLLECTIVE_OTHER},
}

CUSTOM_CALL_ROLES = {
    re.compile(r"Sharding|annotate_device_placement"): Role.LAYOUT,
    re.compile(r"AllocateBuffer"): Role.BUFFER,
    re.compile(
        r"(lapack|blas|(cu|hip)(solver|blas|hybrid|sparse(?=_gtsv))?)_.*|Cholesky|Qr|Eigh"
        r"|LuDecomposition|ProductOfElementaryHouseholderReflectors"
    ): Role.FACTORIZATION,
    re.compile(r".*(cudnn|cublas|triton|mosaic|tpu_custom_call|scaled_dot).*"): Role.KERNEL,
    re.compile(re.escape(TARGET_PREFIX) + "attention.*"): Role.KERNEL,
}

CONVOLUTION_CALLS = ("__onednn$",)  # How the targets of pure custom calls that convolve begin.

BITWISE = frozenset(
    {"and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"}
)
SUMS_OF_TWO = frozenset({"add", "subtract"})

# XLA cannot run these on 16-bit floats on every backend.
NO_16_BIT_KERNEL = frozenset({"cholesky", "triangular_solve"})

# Ops whose operands become their regions' arguments, and whose regions see nothing else.
ISOLATED = frozenset({"sdy.manual_computation", "sdy.named_computation", "mhlo.fusion"})
BRANCHES = frozenset({"case", "if"})
BROADCASTS = frozenset({"broadcast", "broadcast_in_dim", "dynamic_broadcast_in_dim"})

VIEWS = frozenset({Role.LAYOUT, Role.CAST})  # The same numbers, in another order or type.
MOVEMENT = frozenset({Role.LAYOUT, Role.EXTRACT, Role.ASSEMBLE, Role.LINK})
ELEMENTWISE = frozenset(
    {Role.SELECT, Role.CAST, Role.ARITHMETIC, Role.FUNCTION, Role.EXPONENTIAL, Role.PERIODIC}
)
PLAIN = MOVEMENT | {Role.SELECT, Role.CAST, Role.ARITHMETIC}
SCATTERS = frozenset({Role.SCATTER_ADD, Role.SCATTER_MULTIPLY})
REDUCTIONS = frozenset({Role.SUM, Role.EXTREME})
COLLECTIVES = frozenset({Role.COLLECTIVE_SUM, Role.COLLECTIVE_MOVE, Role.COLLECTIVE_OTHER})
STEPWISE = frozenset({"floor", "ceil", "remainder", "round_nearest_even", "round_nearest_afz"})
POOLING = frozenset({"reduce_window", "select_and_scatter"})
# These mean the same at any float width.
RETYPABLE = MOVEMENT | ELEMENTWISE | REDUCTIONS | SCATTERS | {Role.COMPARE}

HALF = frozenset({"bf16", "f16"})  # What matmuls and wires are narrowed to.
FLOAT_BYTES = {dtype: format.bytes for dtype, format in FORMATS.items()} | {"f32": 4, "f64": 8}


@functools.cache
def element_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return -(-int(bits[0]) // 8) * (2 if dtype.startswith("complex") else 1) if bits else 0
