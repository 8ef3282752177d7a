"""What each op is, as far as precision goes. An op that is not listed is passed through."""

import re
from enum import Enum, auto


class Role(Enum):
    """A family of ops that treat rounding errors alike."""

    LAYOUT = auto()  # The same elements, arranged differently or repeated.
    EXTRACT = auto()  # Some of the elements.
    ASSEMBLE = auto()  # The elements of several arrays.
    LINK = auto()  # A value crossing into or out of a region, a barrier or a call.
    SELECT = auto()
    CAST = auto()
    ARITHMETIC = auto()
    FUNCTION = auto()  # Any other elementwise function.
    EXPONENTIAL = auto()  # Turns an absolute error into a relative one, or the reverse.
    PERIODIC = auto()
    COMPARE = auto()
    SUM = auto()
    SCATTER_ADD = auto()
    SCATTER_MULTIPLY = auto()
    EXTREME = auto()  # A maximum or minimum over axes.
    CONTRACTION = auto()
    FACTORIZATION = auto()  # Or a solve.
    KERNEL = auto()  # Compiled elsewhere, for the dtypes that it has.
    COLLECTIVE_SUM = auto()
    COLLECTIVE_MOVE = auto()
    COLLECTIVE_OTHER = auto()
    CONSTANT = auto()
    BUFFER = auto()  # Uninitialized memory.
    IOTA = auto()
    ARGUMENT = auto()
    OTHER = auto()

    __hash__ = object.__hash__  # Enum's own is slow, and roles are looked up for every op.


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
}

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

HALF = frozenset({"bf16", "f16"})
FLOAT_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "f64": 8}
