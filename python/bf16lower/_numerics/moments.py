"""Which leaves of an optimizer's state can do with few bits, as its dataflow tells."""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

FEWEST_ELEMENTS = 4096  # Smaller leaves are a small share of any model.
_SLOW_DECAY = 0.995
# What a value is computed from. Each leaf of the state has a further bit.
_WEIGHTS, _GRADIENTS, _PRODUCT, _FIRST_LEAF = 1, 2, 4, 8


def find_moments(optimizer: Any, params: Any) -> list[bool]:
    """For each leaf of the state: whether it is large, and a statistic that can bear noise.

    A copy or an average of the weights cannot. Nor can a preconditioner, which must stay definite,
    two moments whose difference must stay positive, or a slow average, in which noise piles up.
    """
    start, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
    count, leaves = len(jax.tree.leaves(params)), jax.tree.leaves(state)
    at_start = _Flow().sources(start.jaxpr, [_WEIGHTS] * count)
    found = [
        _is_f32_or_less(leaf.dtype) and leaf.size >= FEWEST_ELEMENTS and not sources
        for leaf, sources in zip(leaves, at_start, strict=True)
    ]
    if not any(found) or (step := _traced_update(optimizer, params, state)) is None:
        return found
    own, flow = [_FIRST_LEAF << number for number in range(len(leaves))], _Flow()
    reached = flow.sources(step, [*[_GRADIENTS] * count, *own, *[_WEIGHTS] * count])
    split = len(reached) - len(leaves)
    used = functools.reduce(operator.or_, reached[:split], 0)
    # What only scales the step may be off by a few tenths.
    delicate = flow.subtracted | (flow.slow & ~flow.dividing)

    def is_moment(bit: int, sources: int) -> bool:
        # Weight decay puts the weights into moments, beside the gradients, and those steer.
        steers = sources & _GRADIENTS and used & bit
        return not (sources & _PRODUCT or delicate & bit) and bool(steers or not sources & _WEIGHTS)

    return [a and is_moment(*b) for a, *b in zip(found, own, reached[split:], strict=True)]


def _is_f32_or_less(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4)


def _traced_update(optimizer: Any, params: Any, state: Any) -> Any:
    """None if it needs further arguments that are not optax's usual ones."""

    def loss(params: Any, *_: Any) -> jax.Array:
        return sum((jnp.square(leaf).sum() for leaf in jax.tree.leaves(params)), jnp.zeros(()))

    def update(names: Sequence[str], grads: Any, state: Any, params: Any) -> Any:
        usual = {"value": jnp.ones(()), "grad": grads, "value_fn": loss, "obj_fn": loss}
        return optimizer.update(grads, state, params, **{name: usual[name] for name in names})

    for names in ((), ("value",), ("value", "grad", "value_fn"), ("obj_fn",)):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return jax.make_jaxpr(functools.partial(update, names))(params, state, params).jaxpr
    return None


class _Flow:
    """Follows sets of sources through a jaxpr.

    Attributes:
        slow: the leaves that are multiplied by nearly 1.
        dividing: what goes into a divisor or a root.
        subtracted: the leaves of whose difference a root is taken.
    """

    def __init__(self) -> None:
        self.slow = self.dividing = self.subtracted = 0
        self._differences: set[int] = set()

    def sources(self, jaxpr: Any, given: Sequence[int]) -> list[int]:
        """The inputs that each result depends on. A scalar, such as a norm, passes nothing on."""
        known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(given), strict=False))
        for equation in jaxpr.eqns:
            inputs = [known.get(id(each), 0) for each in equation.invars]
            name = equation.primitive.name
            if name not in ("scan", "while") and (bodies := [*jaxprs_in_params(equation.params)]):
                ends = [self.sources(body, inputs) for body in bodies]
                outputs = [
                    functools.reduce(operator.or_, each) for each in zip(*ends, strict=False)
                ]
            else:
                joined = functools.reduce(operator.or_, inputs, _PRODUCT * (name == "dot_general"))
                outputs = [joined] * len(equation.outvars)
                self._note(equation, inputs, joined)
            for each, sources in zip(equation.outvars, outputs, strict=False):
                known[id(each)] = sources if math.prod(getattr(each.aval, "shape", ())) > 1 else 0
        return [known.get(id(each), 0) for each in jaxpr.outvars]

    def _note(self, equation: Any, inputs: list[int], joined: int) -> None:
        name = equation.primitive.name
        has_difference = not self._differences.isdisjoint(map(id, equation.invars))
        if name == "mul" and joined.bit_count() == 1 and equation.outvars[0].aval.dtype.kind == "f":
            factors = (each.val for each in equation.invars if isinstance(each, Literal))
            self.slow |= joined if any(_SLOW_DECAY <= factor < 1 for factor in factors) else 0
        elif name in ("div", "sqrt", "rsqrt"):
            self.dividing |= inputs[-1]
            self.subtracted |= joined if name != "div" and has_difference else 0
        elif (name == "sub" and min(inputs) >= _FIRST_LEAF) or (
            name == "add" and has_difference and not min(inputs)
        ):
            self._differences.add(id(equation.outvars[0]))
