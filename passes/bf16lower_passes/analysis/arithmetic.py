"""Arithmetic in a normal form, so that no decision depends on how a program spells it.

`a - b`, `a + (-b)`, `a + -1 * b` and `-(b - a)` are one difference of two terms. `x * x`, `x ** 2`,
`jnp.square(x)` and `abs(x) ** 2` are one product of two factors. `exp(1j * x)` is a sine and a
cosine of `x`.
"""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, MOVEMENT, PLAIN, SUMS_OF_TWO, VIEWS, Role
from bf16lower_passes.ir.walks import downstream, origin, repeats, upstream, walk

_COPIES = VIEWS | {Role.EXTRACT, Role.COLLECTIVE_MOVE}
_TURNS = frozenset({"exponential", "exponential_minus_one", "power"})  # With a complex argument.
_PARTS = frozenset({"complex", "real", "imag"})  # JAX may do complex arithmetic on the parts.


@dataclass(slots=True)
class Term:
    """A value as a scalar times a view of `core`."""

    core: Value
    sign: int = 1  # That of the scalar, as far as the program writes it.
    is_sign_known: bool = True  # False if the scalar has a factor that is given at run time.
    is_repeated: bool = False  # The view is a broadcast, as of a bias or a mean.


class Arithmetic:
    """Reads sums as signed terms, and products as factors."""

    def __init__(self, program: Program) -> None:
        self._known, self._uniform = program.scalars.known, program.scalars.uniform
        self._terms: dict[Value, Term] = {}

    def term(self, value: Value) -> Term:
        """`value` without its layout, casts, negations and scalar factors."""
        if (term := self._terms.get(value)) is None:
            core, sign, is_known, is_repeated = value, 1, True, False
            while True:
                node = core.producer
                if node.role in _COPIES or (node.role is Role.LINK and node.is_invariant):
                    core, is_repeated = node.inputs[0], is_repeated or repeats(node)
                elif node.role is Role.ARITHMETIC and (inner := self._unscaled(node)):
                    core, sign, is_known = inner[0], sign * inner[1], is_known and inner[2]
                else:
                    break
            term = self._terms[value] = Term(core, sign, is_known, is_repeated)
        return term

    def terms(self, node: Node) -> tuple[Term, Term]:
        """The two terms that an `add` or a `subtract` sums."""
        left, right = self.term(node.inputs[0]), self.term(node.inputs[1])
        if node.name == "add":
            return left, right
        return left, Term(right.core, -right.sign, right.is_sign_known, right.is_repeated)

    def is_difference(self, node: Node) -> bool:
        """Whether `node` sums two floats of opposite signs."""
        if node.name not in SUMS_OF_TWO or not node.output.is_float:
            return False
        left, right = self.terms(node)
        return left.sign != right.sign

    def is_negation(self, node: Node) -> bool:
        """Whether `node` is `-x`, `0 - x` or `-1 * x`."""
        if node.name == "multiply":
            return any(self._known.get(factor) == -1 for factor in node.inputs)
        is_from_zero = node.name == "subtract" and self._known.get(node.inputs[0]) == 0
        return is_from_zero or node.name == "negate"

    def only_scales(self, node: Node, value: Value) -> bool:
        """Whether `node` moves `value`, or does arithmetic on it with nothing but scalars."""
        if node.role in MOVEMENT or node.role in COLLECTIVES:
            return True
        if node.role not in PLAIN:
            return False
        for other in node.inputs:
            if other is not value and other.is_float and other not in self._uniform:
                return False
        return True

    def is_subtracted_from_source(self, cast: Node) -> bool:
        """Whether the program takes what `cast` rounds away, as in `x - x.astype(bf16)`. Not so in
        `y[1:] - y[:-1]`, where both sides have been through the cast."""
        source = self.term(cast.inputs[0]).core
        views = downstream([cast.output], lambda n, _: n.role in _COPIES or self.is_negation(n))
        differences = [
            user
            for view in views
            if view.dtype == cast.inputs[0].dtype
            for user in filter(self.is_difference, view.users)
            if all(term.core is source for term in self.terms(user))
        ]
        return any(sum(map(self._is_rounded, each.inputs)) == 1 for each in differences)

    def _is_rounded(self, side: Value) -> bool:
        """Whether a term has been narrower than its core on its way."""
        core = self.term(side).core
        way = upstream([side], lambda n, v: n.output is not core and self.term(v).core is core)
        return any(value.dtype != core.dtype and value.dtype in FORMATS for value in way)

    def _unscaled(self, node: Node) -> tuple[Value, int, bool] | None:
        """The input of which `node` gives a multiple, its sign, and whether that is known."""
        if node.name in ("negate", "subtract"):
            return (node.inputs[-1], -1, True) if self.is_negation(node) else None
        pair = factors(node)
        if pair and pair[0] is pair[1]:
            root = origin(pair[0], _COPIES).producer
            return (root.inputs[0], 1, True) if root.name == "sqrt" else None
        if node.name not in ("multiply", "divide"):
            return None
        for scaled, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.name == "multiply")]:
            if (number := self._known.get(factor)) is not None:
                return scaled, -1 if number < 0 else 1, True
            is_count = node.name == "divide"
            if factor in self._uniform and (is_count or scaled not in self._uniform):
                is_negated = self.is_negation(origin(factor, _COPIES).producer)
                return scaled, -1 if is_negated else 1, is_count
        return None


def factors(node: Node) -> list[Value]:
    """The two values that a product, a square or a contraction multiplies; or else none."""
    if node.role is Role.CONTRACTION:
        return node.inputs[:2]
    if node.name == "multiply":
        left, right = node.inputs
    elif node.role is Role.ARITHMETIC and node.name in ("chlo.square", "power"):
        left = right = node.inputs[0]
    else:
        return []
    signed = _under_abs(left) if left.producer.name in ("abs", "convert") else None
    return [signed, signed] if signed and signed is _under_abs(right) else [left, right]


def _under_abs(value: Value) -> Value | None:
    node = origin(value, (Role.CAST,)).producer
    return node.inputs[0] if node.name == "abs" and node.inputs[0].is_float else None


def periodic_ops(program: Program) -> list[Node]:
    """The ops that read angles: sines and their kin, and the ops at which real numbers become the
    argument of a complex exponential, sine or power."""
    periodic = program.with_role(Role.PERIODIC)
    powers = program.with_role(Role.EXPONENTIAL, Role.FUNCTION)
    turning = periodic + [node for node in powers if node.name in _TURNS]

    def plain_producers(node: Node) -> list[Node]:
        producers = (value.producer for value in node.inputs)
        return [each for each in producers if each.role in PLAIN or each.name in _PARTS]

    behind = walk((node for node in turning if _is_complex(node.output)), plain_producers)
    return periodic + [node for node in behind if node.data and _is_complex(node.output)]


def _is_complex(value: Value) -> bool:
    return value.dtype.startswith("complex")
