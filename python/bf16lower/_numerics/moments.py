"""Which leaves of an optimizer's state can do with few bits, as its dataflow tells."""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

FEWEST_ELEMENTS = 4096  # Smaller leaves are a small share of any model.
_SLOW_DECAY, _LATE_STEP = 0.995, 10_000
# What a value is computed from. Each leaf of the state has a further bit.
_WEIGHTS, _GRADIENTS, _PRODUCT, _FIRST_LEAF = 1, 2, 4, 8


class Coding(Enum):
    """What becomes of one leaf of the state."""

    NONE = auto()
    SPARED = auto()  # It stays f32, but has scales, so that a checkpoint which coded it restores.
    DIVISOR = auto()  # It is coded, and never becomes zero.
    MOMENT = auto()


def find_moments(optimizer: Any, params: Any) -> list[Coding]:
    """For each leaf of the state: whether it is large, and a statistic that can bear noise.

    A copy or an average of the weights cannot. Nor can a preconditioner, which must stay definite,
    two moments whose difference must stay positive, or a slow average or a running total, in which
    noise piles up.
    """
    start, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
    count, leaves = len(jax.tree.leaves(params)), jax.tree.leaves(state)
    first = _Flow(zip(start.jaxpr.constvars, start.consts, strict=False))
    at_start = first.sources(start.jaxpr, [_WEIGHTS] * count)
    found = [
        _is_f32_or_less(leaf.dtype) and leaf.size >= FEWEST_ELEMENTS and not sources
        for leaf, sources in zip(leaves, at_start, strict=True)
    ]
    if not any(found) or (step := _traced_update(optimizer, params, state)) is None:
        return [Coding.DIVISOR if is_found else Coding.NONE for is_found in found]
    # Rates may lie in the state, or follow from its counters.
    numbers = [
        np.asarray(_LATE_STEP, leaf.dtype) if leaf.dtype == np.int32 else first.number(each)
        for leaf, each in zip(leaves, start.jaxpr.outvars, strict=True)
    ]
    given = zip(step.jaxpr.invars[count:], numbers, strict=False)
    flow = _Flow([*given, *zip(step.jaxpr.constvars, step.consts, strict=False)])
    own = [_FIRST_LEAF << number for number in range(len(leaves))]
    reached = flow.sources(step.jaxpr, [*[_GRADIENTS] * count, *own, *[_WEIGHTS] * count])
    split = len(reached) - len(leaves)
    used = functools.reduce(operator.or_, reached[:split], 0)
    # What only scales the step may be off by a few tenths.
    delicate = flow.subtracted | (flow.plainly_slow & ~flow.dividing)

    def coding(is_found: bool, bit: int, sources: int) -> Coding:
        # Weight decay puts the weights into moments, beside the gradients, and those steer.
        is_statistic = (sources & _GRADIENTS and used & bit) or not sources & _WEIGHTS
        if not (is_found and is_statistic) or sources & _PRODUCT or delicate & bit:
            return Coding.NONE
        if bit & ((sources & ~flow.decaying) | (flow.slow & ~flow.dividing)):
            return Coding.SPARED
        return Coding.DIVISOR if flow.dividing & bit else Coding.MOMENT

    return list(map(coding, found, own, reached[split:]))


def _is_f32_or_less(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4)


def _is_array(variable: Any) -> bool:
    return math.prod(getattr(variable.aval, "shape", ())) > 1


def _traced_update(optimizer: Any, params: Any, state: Any) -> Any:
    """None if it needs further arguments that are not optax's usual ones."""

    def loss(params: Any, *_: Any) -> jax.Array:
        return sum((jnp.square(leaf).sum() for leaf in jax.tree.leaves(params)), jnp.zeros(()))

    def update(names: Sequence[str], grads: Any, state: Any, params: Any) -> Any:
        usual = {"value": jnp.ones(()), "grad": grads, "value_fn": loss, "obj_fn": loss}
        return optimizer.update(grads, state, params, **{name: usual[name] for name in names})

    for names in ((), ("value",), ("value", "grad", "value_fn"), ("obj_fn",)):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return jax.make_jaxpr(functools.partial(update, names))(params, state, params)
    return None


class _Flow:
    """Follows sets of sources through a jaxpr.

    Attributes:
        decaying: the leaves that are multiplied by a number, and so forget their noise.
        slow: those for which that number is nearly 1.
        plainly_slow: those for which it is a literal too.
        dividing: what goes into a divisor or a root.
        subtracted: the leaves of whose difference a root is taken.
    """

    def __init__(self, numbers: Iterable[tuple[Any, Any]]) -> None:
        """`numbers` are the values of some variables."""
        self.decaying = self.slow = self.plainly_slow = self.dividing = self.subtracted = 0
        self._differences: set[int] = set()
        self._leads: dict[int, int] = {}  # For a leaf less a gradient, that leaf.
        self._numbers = {id(variable): x for variable, x in numbers if not variable.aval.shape}

    def number(self, variable: Any) -> Any:
        """The value of a scalar, or None if that is not known."""
        return variable.val if isinstance(variable, Literal) else self._numbers.get(id(variable))

    def _compute(self, equation: Any) -> None:
        """Follow the plain arithmetic of scalars."""
        given = list(map(self.number, equation.invars))
        is_scalar = not any(getattr(each.aval, "shape", True) for each in equation.outvars)
        if is_scalar and not equation.effects and all(each is not None for each in given):
            with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
                made = equation.primitive.bind(*given, **equation.params)
                made = made if equation.primitive.multiple_results else [made]
                self._numbers.update(zip(map(id, equation.outvars), made, strict=True))

    def sources(self, jaxpr: Any, given: Sequence[int]) -> list[int]:
        """The inputs that each result depends on. A scalar, such as a norm, passes nothing on."""
        known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(given), strict=False))
        for equation in jaxpr.eqns:
            inputs = [known.get(id(x), 0) if _is_array(x) else 0 for x in equation.invars]
            name = equation.primitive.name
            if name not in ("scan", "while") and (bodies := [*jaxprs_in_params(equation.params)]):
                for body in bodies:
                    pairs = zip(reversed(body.invars), reversed(equation.invars), strict=False)
                    self._numbers |= {id(inner): self.number(outer) for inner, outer in pairs}
                ends = [self.sources(body, inputs) for body in bodies]
                outputs = [
                    functools.reduce(operator.or_, each) for each in zip(*ends, strict=False)
                ]
            else:
                joined = functools.reduce(operator.or_, inputs, _PRODUCT * (name == "dot_general"))
                outputs = [joined] * len(equation.outvars)
                self._note(equation, inputs, joined)
            self._compute(equation)
            known.update(zip(map(id, equation.outvars), outputs, strict=False))
        return [known.get(id(x), 0) if _is_array(x) else 0 for x in jaxpr.outvars]

    def _note(self, equation: Any, inputs: list[int], joined: int) -> None:
        name = equation.primitive.name
        has_difference = not self._differences.isdisjoint(map(id, equation.invars))
        if name == "sub" and inputs[0] & _GRADIENTS and inputs[1].bit_count() == 1:
            self.decaying |= inputs[1]  # As in `m + rate * (g - m)`.
        if name == "sub" and inputs[1] & _GRADIENTS and inputs[0].bit_count() == 1:
            self._leads[id(equation.outvars[0])] = inputs[0]
        elif name == "sign":  # As in Yogi's `v - rate * sign(v - g**2) * g**2`.
            self.decaying |= self._leads.get(id(equation.invars[0]), 0)
        if (
            name == "mul"
            and joined.bit_count() == 1
            and _is_f32_or_less(equation.outvars[0].aval.dtype)
        ):
            for each in (each for each in equation.invars if not each.aval.shape):
                self.decaying |= joined
                if (factor := self.number(each)) is not None and _SLOW_DECAY <= factor < 1:
                    self.slow |= joined
                    self.plainly_slow |= joined if isinstance(each, Literal) else 0
        elif name in ("div", "sqrt", "rsqrt"):
            self.dividing |= inputs[-1]
            self.subtracted |= joined if name != "div" and has_difference else 0
        elif (name == "sub" and min(inputs) >= _FIRST_LEAF) or (
            name == "add" and has_difference and not min(inputs)
        ):
            self._differences.add(id(equation.outvars[0]))
