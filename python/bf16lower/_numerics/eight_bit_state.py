"""An optax optimizer with its large state in 8 bits."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bf16lower_kernels import eight_bits
from bf16lower_kernels.rounding import at_site, site_words, stream_of_counters
from bf16lower_passes.ir.locations import CODING_SCOPE
from bf16lower_passes.ir.walks import walk

if TYPE_CHECKING:
    import optax

_VERSION = "v1"


class EightBitState(NamedTuple):
    """The state of `with_8bit_state`. Checkpoints hold these names."""

    inner: Any  # The optimizer's own, with bytes in place of each leaf that is coded.
    # Under the code's version, by the leaf's number. With no leaf coded, a zero: then
    # `optax.tree_map_params`, which starts an optimizer with no weights, takes it as one leaf.
    scales: dict[str, Any]
    rounding_step: jax.Array


def with_8bit_state(
    optimizer: "optax.GradientTransformation",
) -> "optax.GradientTransformationExtraArgs":
    """The same optax optimizer, with each large leaf of its state in 8.5 bits an element.

    It computes in f32, and rounds without bias, under plain `jax.jit` too. Small leaves, counters
    and copies of the weights are left as they are.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"with_8bit_state expects an optax optimizer, but got a {type(optimizer).__name__}; "
            "pass `optax.adamw(1e-3)`, not `optax.adamw` or a state."
        )
    import optax

    from bf16lower._numerics.moments import Coding, find_moments  # Not every JAX can load it.

    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    inner = optax.with_extra_args_support(optimizer)

    @functools.cache
    def codings_for(tree: Any, types: tuple[Any, ...]) -> list[Coding]:
        return find_moments(inner, tree.unflatten(types))

    def codings(params: Any) -> list[Coding]:
        types, tree = jax.tree.flatten(jax.eval_shape(_widened, params))
        return codings_for(tree, tuple(types))

    def stored(
        leaves: Iterable[Any], tree: Any, plan: Mapping[int, Coding], step: jax.Array
    ) -> Any:
        kept, scales = [], {}
        with jax.named_scope(CODING_SCOPE):
            stream = stream_of_counters(step)
        for number, leaf in enumerate(leaves):
            with jax.named_scope(CODING_SCOPE):
                if plan.get(number) is Coding.SPARED:
                    scales[str(number)] = _plain_scales(leaf)
                elif number in plan:
                    site = [np.uint32(word) for word in site_words("with_8bit_state", number)]
                    # As operands, these let leaves of one shape share a compiled kernel.
                    words = jax.lax.optimization_barrier(at_site(*stream, site))  # type: ignore[arg-type]
                    encode = _encoder(least=int(plan[number] is not Coding.MOMENT))
                    leaf, scales[str(number)] = encode(leaf, *words)
            kept.append(leaf)
        return EightBitState(
            tree.unflatten(kept), {_VERSION: scales or jnp.zeros((), jnp.int32)}, step
        )

    def init(params: Any) -> EightBitState:
        plan = {n: coding for n, coding in enumerate(codings(params)) if coding is not Coding.NONE}
        leaves, tree = _leaf_by_leaf(lambda params: inner.init(_widened(params)), params)
        return stored(leaves, tree, plan, jnp.zeros((), jnp.int32))  # type: ignore[no-any-return]

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        old, tree = jax.tree.flatten(getattr(state, "inner", None))
        scales = _scales_of(state)
        with jax.named_scope(CODING_SCOPE):
            wide = [
                _decode(x, scales[n]) if n in scales else _widened(x) for n, x in enumerate(old)
            ]
        if "grad" in extra:
            extra["grad"] = _widened(extra["grad"])
        steps, new = inner.update(
            _widened(updates), tree.unflatten(wide), _widened(params), **extra
        )
        leaves, tree = jax.tree.flatten(new)
        leaves = [x if n in scales else _like(x, old[n]) for n, x in enumerate(leaves)]
        if jax.tree.structure(steps) == jax.tree.structure(updates):
            steps = jax.tree.map(_like, steps, updates)
        # Each leaf keeps its dtype, whatever a release would make of it at the start.
        known = dict(enumerate(codings(updates))) if scales else {}
        plan = {
            n: Coding.MOMENT if known.get(n) is Coding.MOMENT else Coding.DIVISOR for n in scales
        }
        plan |= {n: Coding.SPARED for n in scales if old[n].dtype != jnp.int8}
        return steps, stored(leaves, tree, plan, state.rounding_step + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def _scales_of(state: Any) -> dict[int, jax.Array]:
    if not hasattr(state, "scales"):
        raise TypeError(
            f"with_8bit_state's update got a {type(state).__name__} as its state; "
            "make the state with the init of the optimizer that with_8bit_state returned."
        )
    if _VERSION not in state.scales:
        raise ValueError(
            f"This optimizer's state has the code {', '.join(state.scales)}, and this bf16lower "
            f"knows {_VERSION}; upgrade bf16lower."
        )
    held = state.scales[_VERSION]
    return {int(number): x for number, x in held.items()} if hasattr(held, "items") else {}


def _leaf_by_leaf(init: Callable[[Any], Any], params: Any) -> tuple[Iterator[Any], Any]:
    """The leaves of `init(params)`, each made only when it is asked for; and their tree."""
    closed, state = jax.make_jaxpr(init, return_shape=True)(params)
    jaxpr, weights = closed.jaxpr, dict(jax.tree.leaves_with_path(params))
    makers = {id(each): n for n, equation in enumerate(jaxpr.eqns) for each in equation.outvars}

    def makers_of(variables: Any) -> list[int]:
        return [makers[id(each)] for each in variables if id(each) in makers]

    def made(result: Any, path: Any) -> Any:
        needed = walk(makers_of([result]), lambda number: makers_of(jaxpr.eqns[number].invars))
        own = jaxpr.replace(
            eqns=[jaxpr.eqns[number] for number in sorted(needed)], outvars=[result]
        )
        (leaf,) = jax.core.eval_jaxpr(own, closed.consts, *weights.values())
        # Only outside a trace does `zeros_like` copy a weight's sharding.
        like = next((weights[path[n:]] for n in range(len(path) + 1) if path[n:] in weights), None)
        is_placed = not isinstance(like, jax.core.Tracer) and getattr(like, "committed", False)
        is_alike = is_placed and np.shape(leaf) == like.shape  # type: ignore[union-attr]
        return jax.device_put(leaf, like.sharding) if is_alike else jnp.asarray(leaf)  # type: ignore[union-attr]

    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    return map(made, jaxpr.outvars, paths), jax.tree.structure(state)


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _widened(tree: Any) -> Any:
    def widened(x: Any) -> Any:
        return x.astype(jnp.float32) if _is_float(x) and x.dtype.itemsize < 4 else x

    return jax.tree.map(widened, tree)


def _like(x: Any, old: Any) -> Any:
    return x.astype(old.dtype) if _is_float(x) and _is_float(old) and x.dtype != old.dtype else x


def _sharded_like_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """Explicit shardings do not survive a reshape into blocks, so the compiler places those."""

    @jax.jit
    @functools.wraps(function)
    def placed(x: jax.Array, *others: jax.Array) -> Any:
        sharding = jax.typeof(x).sharding
        if not any(sharding.spec):
            return function(x, *others)

        def like_x(result: Any) -> Any:
            parts = zip(sharding.spec, result.shape, strict=True)
            sizes = zip(x.shape, sharding.shard_shape(x.shape), parts, strict=True)
            spec = (None if n % (whole // shard) else axes for whole, shard, (axes, n) in sizes)
            return sharding.update(spec=jax.P(*spec))

        plain = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (x, *others))
        wanted = jax.tree.map(like_x, jax.eval_shape(function, *plain))
        return jax.sharding.auto_axes(function, out_sharding=wanted)(x, *others)

    return placed


_decode = _sharded_like_first(eight_bits.decode)


_plain_scales = _sharded_like_first(eight_bits.plain_scales)


@functools.cache
def _encoder(least: int) -> Callable[..., Any]:
    @jax.custom_jvp
    @_sharded_like_first
    def encode(x: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
        return eight_bits.encode(x.astype(jnp.float32), first, second, least)

    encode.defjvp(_refuse_derivative)
    return encode


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "with_8bit_state's update cannot be differentiated, since its state is integers; use the "
        "optimizer that it wraps there."
    )
