"""Every use that the decorator makes of JAX's private modules, attributes and protocols.

Nothing private is touched at import. `require` tells whether all of it is there.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import importlib
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

# By module of `jax._src`. After a dot comes an attribute that an object has, or that a class or a
# function gives to what it makes.
PRIVATE_NAMES = {
    "core": """trace_state_clean trace_ctx.is_top_level unsafe_am_i_under_a_jit positional_effects
        AbstractToken abstract_token ShapedArray DebugInfo.safe_arg_names
        DebugInfo.safe_result_paths DebugInfo.func_name DebugInfo.arg_names""",
    "distributed": "global_state.client",
    "interpreters.batching": "bdim_at_front fancy_primitive_batchers",
    "interpreters.mlir": """_lowerings lower_per_platform lower_with_sharding_in_types
        ModuleContext.replace ModuleContext.cached_primitive_lowerings ModuleContext.lowering_cache
        LoweringParameters.for_export LoweringParameters.override_lowering_rules""",
    "interpreters.partial_eval": "const_fold_rules",
    "interpreters.pxla": """MeshComputation.compile MeshComputation._hlo MeshComputation._executable
        MeshComputation._device_list MeshComputation._platforms MeshComputation.compile_args
        MeshComputation._compiler_options_kvs MeshExecutable._unloaded_executable
        MeshExecutable.create_cpp_call MeshExecutable.call UnloadedMeshExecutable.load
        MeshExecutable.unsafe_call MeshComputation.const_args MutationData""",
    "lib": "_jax.PjitFunction._cache_miss _jax.PjitFunction.__setstate__ cuda_versions",
    "mesh": "get_concrete_mesh",
    "pjit": """jit_p make_jit _resolve_and_lower convert_to_metaty _cpp_pjit._fun
        _cpp_pjit._jit_info""",
    "sharding_impls": "UNSPECIFIED",
    "stages": """Traced._consts Lowered._lowering Compiled._executable Compiled._params
        CompiledCallParams.const_args""",
    "state.types": "WriteEffect",
    "xla_bridge": "backends_are_initialized",
}
# Only `everywhere` needs these.
PMAP_NAMES = {
    "pmap": """_prepare_pmap _cached_shard_map CachedShardMap.jitted_f
        CachedShardMap.jitted_f_with_shardings"""
}
LOOP_NAMES = {"dispatch": "xla_primitive_callable", "core": "Primitive.impl"}

MISSED = object()  # What `cached_calls_of` returns in place of results.


@functools.cache
def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


def require(table: dict[str, str]) -> None:
    """Raise an error that names the first of these that this JAX lacks."""
    for module, names in table.items():
        for name in names.split():
            *path, attribute = name.split(".")
            owner = functools.reduce(getattr, path, _private(module))
            maker = vars(owner).get("__init__") if isinstance(owner, type) else owner
            given = getattr(getattr(maker, "__code__", None), "co_names", ())
            if not (hasattr(owner, attribute) or attribute in given):
                raise AttributeError(f"jax._src.{module} has no {name}")


def require_private_names() -> None:
    require(PRIVATE_NAMES)
    jitted = jax.jit(abs)
    unwrap_jit(jitted)
    cached_calls_of(jitted)


def has_started() -> bool:
    """Whether JAX has set up its devices. Until then, a program may still configure them."""
    return bool(_private("xla_bridge").backends_are_initialized())


def is_tracing() -> bool:
    return not _private("core").trace_state_clean()


def context_mesh() -> Any:
    """What `jax.sharding.get_mesh` gives, but inside a trace too."""
    return _private("mesh").get_concrete_mesh()


def top_level_test() -> Callable[[], bool]:
    """A test that implies `not is_tracing()`, at half its cost."""
    return _private("core").trace_ctx.is_top_level  # type: ignore[no-any-return]


def is_staging() -> bool:
    """True under jit, scan, cond and remat; false under an eager grad, vmap or shard_map."""
    return bool(_private("core").unsafe_am_i_under_a_jit())


def guard_constant_folding(declines: Callable[[Any, Any], bool]) -> None:
    """While tracing, leave a constant's cast unfolded if `declines(constant, new_dtype)`."""
    rules = _private("interpreters.partial_eval").const_fold_rules
    fold = rules[jax.lax.convert_element_type_p]

    def guarded(consts: Any, params: Any, avals: Any) -> Any:
        return None if declines(consts[0], params["new_dtype"]) else fold(consts, params, avals)

    rules[jax.lax.convert_element_type_p] = guarded


def wrap_nested_lowering(wrapper: Callable[..., Any]) -> None:
    """Lower each jit inside another by `wrapper(jax_rule, ctx, *operands, **params)`."""
    rules, primitive = _private("interpreters.mlir")._lowerings, _private("pjit").jit_p
    entry = rules[primitive]
    rules[primitive] = dataclasses.replace(entry, rule=functools.partial(wrapper, entry.rule))


def wrap_outermost_lowering(wrapper: Callable[..., Any]) -> None:
    """Lower each outermost jit by `wrapper(jax_function, **params)`."""
    pjit = _private("pjit")
    # From jax 0.12.2 on, lowering ahead of time goes straight to the later of these.
    is_split = hasattr(pjit, "_finalize_lojax")
    hooked = "_pjit_lower" if is_split else "_resolve_and_lower"
    if hooked not in inspect.unwrap(jax.stages.Traced.lower).__code__.co_names:
        raise AttributeError(f"JAX no longer lowers through {hooked}")
    original = getattr(pjit, hooked)
    # The later one is in a cache, which has no attribute for the function that it holds.
    held = gc.get_referents(original) if is_split else [original]
    (function,) = (each for each in held if getattr(each, "__name__", None) == hooked)
    stated = inspect.signature(function).parameters
    operator.itemgetter("jaxpr", "name", "lowering_platforms", "lowering_parameters")(stated)
    parameters = tuple(stated)

    def by_name(*arguments: Any, **params: Any) -> Any:
        names = parameters[: len(arguments)]

        def by_position(**given: Any) -> Any:
            return original(*[given.pop(name) for name in names], **given)

        return wrapper(by_position, **dict(zip(names, arguments, strict=True)), **params)

    _copy_cache_methods(original, by_name)
    setattr(pjit, hooked, by_name)


def wrap_making_of_jits(wrapper: Callable[..., Any]) -> None:
    """Make each `jax.jit`, however it was imported, by `wrapper(jax_function, fun, **options)`."""
    pjit = _private("pjit")
    pjit.make_jit = functools.partial(wrapper, pjit.make_jit)


def wrap_pmaps(wrapper_for: Callable[[Any], Callable[[Any], Any] | None]) -> None:
    """As each `jax.pmap` is made, `wrapper_for(fun)` may give a wrapper for the jits that JAX makes
    for it later. That travels on the name of its axis."""
    pmap = _private("pmap")
    prepare, make_jits = pmap._prepare_pmap, pmap._cached_shard_map

    class Axis(str):
        """Equals the plain name."""

        wrapper: Callable[[Any], Any]

    def prepare_wrapper(fun: Any, *args: Any) -> Any:
        axis, *others = prepare(fun, *args)
        if isinstance(axis, str) and (wrapper := wrapper_for(fun)):
            axis = Axis(axis)
            axis.wrapper = wrapper
        return axis, *others

    def make_wrapped_jits(*args: Any) -> Any:
        if not isinstance(axis := args[-1], Axis):
            return make_jits(*args)
        made = make_jits(*args[:-1], str(axis))
        names = ("jitted_f", "jitted_f_with_shardings")
        return made._replace(**{name: axis.wrapper(getattr(made, name)) for name in names})

    _copy_cache_methods(make_jits, make_wrapped_jits)
    pmap._prepare_pmap, pmap._cached_shard_map = prepare_wrapper, make_wrapped_jits


def wrap_eager_calls(primitive: Any, wrapper: Callable[..., Any]) -> None:
    """Outside any jit, run `primitive` by `wrapper(jitted, **params)` in place of JAX's `jitted`,
    unless that gives None."""
    jax_rule, jit_of = primitive.impl, _private("dispatch").xla_primitive_callable

    def run(*args: Any, **params: Any) -> Any:
        function = wrapper(jit_of(primitive, **params), **params)
        return jax_rule(*args, **params) if function is None else function(*args)

    primitive.def_impl(run)


def wrap_eager_jits(wrapper: Callable[..., Any]) -> None:
    """Run each jit that an eager transform has made by `wrapper(jax_rule, *arrays, **params)`."""
    primitive = _private("pjit").jit_p
    primitive.def_impl(functools.partial(wrapper, primitive.impl))


def lower_equation(arrays: Sequence[Any], params: dict[str, Any]) -> Any:
    """The computation that JAX's rule runs for those."""
    pjit, parameters = _private("pjit"), _private("interpreters.mlir").LoweringParameters()
    usual = {"lowering_platforms": None, "lowering_parameters": parameters, "pgle_profiler": None}
    return pjit._resolve_and_lower([*map(pjit.convert_to_metaty, arrays)], **params, **usual)


def _copy_cache_methods(cached: Any, wrapper: Any) -> None:
    vars(wrapper).update({n: getattr(cached, n) for n in dir(cached) if n.startswith("cache_")})


@contextlib.contextmanager
def holding(computation: Any, module: ir.Module, options: dict[str, Any]) -> Iterator[None]:
    """Give a computation another module, which it keeps unless the block fails."""
    before = computation._hlo, compiler_options_of(computation)
    set_module(computation, module, options)
    try:
        yield
    except BaseException:
        set_module(computation, *before)
        raise


def wrap_compiling(computation: Any, wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Compile this one computation by `wrapper(computation, jax_compile)`."""
    own, method = weakref.proxy(computation), type(computation).compile
    computation.compile = lambda *a, **k: wrapper(own, functools.partial(method, own, *a, **k))


def as_nested_call(params: dict[str, Any]) -> Any:
    """A jaxpr whose one equation is the jit that `wrap_outermost_lowering` shows as `params`."""
    lowering_only = {"args", "lowering_platforms", "lowering_parameters", "pgle_profiler"}
    lowering_only |= {"all_args_info", "kept_var_idx", "inout_aliases", "mut"}
    own = {name: value for name, value in params.items() if name not in lowering_only}
    own.setdefault("keep_unused", True)
    bind = functools.partial(_private("pjit").jit_p.bind, **own | {"compiler_options_kvs": ()})
    return jax.make_jaxpr(bind)(*params["jaxpr"].in_avals)


def computation_of(lowered: Any) -> Any:
    return lowered._lowering


def devices_of(computation: Any) -> list[Any]:
    return list(computation._device_list or jax.local_devices()[:1])


def with_module(lowered: Any, module: ir.Module) -> Any:
    """A `jax.stages.Lowered` like `lowered`, for another module with the same signature."""
    twin = copy.copy(lowered)
    twin._lowering = _twin(lowered._lowering, module)
    return twin


def compile_twin(
    computation: Any,
    module: ir.Module,
    results: Sequence[tuple[tuple[int, ...], str]],
    options: dict[str, Any] | None,
) -> tuple[Any, Callable[..., Any]]:
    """The executable of a module with the arguments of a computation's, and other results; and
    that as a function of flat inputs. It writes to no ref."""
    twin, nothing, refs = (
        _twin(computation, module),
        (None,) * len(results),
        computation.compile_args["mut"],
    )
    twin.compile_args = computation.compile_args | {
        "global_out_avals": [
            _private("core").ShapedArray(s, jax.numpy.dtype(t)) for s, t in results
        ],
        "out_shardings": (_private("sharding_impls").UNSPECIFIED,) * len(results),
        "out_layouts": nothing,
        "mut": refs and _private("interpreters.pxla").MutationData(refs.in_mut, nothing),
        "pgle_profiler": None,
    }
    executable = twin.compile(options or None)
    return executable, functools.partial(executable.unsafe_call, *twin.const_args)


def _twin(computation: Any, module: ir.Module) -> Any:
    twin = copy.copy(computation)
    vars(twin).pop("compile", None)
    twin._hlo, twin._executable = module, None
    return twin


def result_avals(computation: Any) -> Sequence[Any]:
    """Of the function's flat results, and then of its refs' last values."""
    return computation.compile_args["global_out_avals"]  # type: ignore[no-any-return]


def which_results_are_refs(computation: Any) -> list[bool]:
    refs = computation.compile_args["mut"]
    return (
        [at is not None for at in refs.out_mut]
        if refs
        else [False] * len(result_avals(computation))
    )


def token_count(computation: Any) -> int:
    """How many come before those in its module's results."""
    return len(computation.compile_args["ordered_effects"])


def module_of(computation: Any) -> ir.Module:
    return computation._hlo


def set_module(computation: Any, module: ir.Module, options: dict[str, Any]) -> None:
    """`options` are the compiler's."""
    computation._hlo, computation._executable = module, None
    computation._compiler_options_kvs = tuple(options.items())


def compiler_options_of(computation: Any) -> dict[str, Any]:
    return dict(computation._compiler_options_kvs)


def has_devices(computation: Any) -> bool:
    """Not so under an abstract mesh, and then it cannot be compiled yet."""
    return bool(computation._device_list)


def platforms_of(computation: Any) -> Sequence[str]:
    return computation._platforms  # type: ignore[no-any-return]


def devices_named_by(computation: Any) -> list[Any]:
    """A real device and an abstract one, each if the computation names it."""
    mesh = computation.compile_args["context_mesh"].abstract_mesh
    return [next(iter(computation._device_list or ()), None), mesh.abstract_device]


def devices_in(context: Any) -> list[Any]:
    """The same, for the module that is being written."""
    axes = context.axis_context
    assigned = getattr(axes, "device_assignment", None) or (None,)
    meshes = [getattr(axes, name, None) for name in ("abstract_mesh", "mesh")]
    return [assigned[0], *(mesh.abstract_mesh.abstract_device for mesh in meshes if mesh)]


def cudnn_version() -> int | None:
    """Such as 91900, if JAX's CUDA plugin is installed."""
    plugin = _private("lib").cuda_versions
    with contextlib.suppress(RuntimeError):
        return plugin and plugin.cudnn_get_version()  # type: ignore[no-any-return]
    return None


def unwrap_jit(fun: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside `jax.jit(fun, **options)`, and those options with their argument
    numbers and names resolved. Anything else comes back with no options."""
    from jax.experimental.layout import Format

    if not isinstance(fun, _jit_type()) or fun._jit_info.use_resource_env:  # The latter is pjit.
        return fun, {}
    info = fun._jit_info
    names = "static_argnums static_argnames donate_argnums donate_argnames keep_unused"
    options = {name: getattr(info, name) for name in [*names.split(), "device", "backend"]}
    options["compiler_options"] = dict(info.compiler_options_kvs)
    for name in ("in", "out"):
        shardings = getattr(info, f"{name}_shardings_leaves")
        layouts = getattr(info, f"{name}_layouts_leaves")
        kinds = jax.sharding.Sharding | jax.P
        known: list[Any] = [s if isinstance(s, kinds) else None for s in shardings]
        leaves = [s if at is None else Format(at, s) for s, at in zip(known, layouts, strict=True)]
        if any(leaf is not None for leaf in leaves):
            tree = getattr(info, f"{name}_shardings_treedef")
            options[f"{name}_shardings"] = tree.unflatten(leaves)
    return fun._fun, {name: value for name, value in options.items() if value or "shard" in name}


def cached_calls_of(jitted: Any) -> Callable[..., Any]:
    """`jitted` for the calls that its dispatch cache holds. Any other gives `MISSED`, with nothing
    traced or run. Make it together with `jitted`, since `jax.clear_caches` starts a new cache."""
    twin, state = _jit_type().__new__(_jit_type()), jitted.__getstate__()
    if not callable(state["cache_miss"]):
        raise TypeError("a jit has no cache_miss")
    # These are the results, what to put into the cache, and whether to drop the entry.
    twin.__setstate__(state | {"cache_miss": lambda *_, **__: (MISSED, None, True)})
    twin._fun = jitted._fun  # For `jax.debug_nans`.
    return twin  # type: ignore[no-any-return]


def call_uncached(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a jit, and leave its dispatch cache as it is."""
    return jitted._cache_miss(*args, **kwargs)[0]


@functools.cache
def _jit_type() -> Any:
    return type(jax.jit(abs))


def captured_tracers(traced: Any) -> list[Any]:
    """What a `jax.stages.Traced` closes over. They are the first inputs of its jaxpr."""
    return list(traced._consts)


def argument_names(jaxpr: Any, count: int) -> list[str]:
    """Of the last `count` inputs of a closed jaxpr."""
    names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
    return list(names[len(names) - count :])


def is_derivative(jaxpr: Any) -> bool:
    return jaxpr.jaxpr.debug_info.arg_names is None


def function_name(jaxpr: Any) -> str:
    return str(jaxpr.jaxpr.debug_info.func_name)


def result_paths(jaxpr: Any) -> Sequence[str]:
    return jaxpr.jaxpr.debug_info.safe_result_paths(len(jaxpr.out_avals))  # type: ignore[no-any-return]


def written_refs(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The refs, among a closed jaxpr's constants and its `inputs`, that it writes to."""
    values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=False))
    values |= zip(jaxpr.jaxpr.invars, inputs, strict=True)
    kind = _private("state.types").WriteEffect
    written = {effect.input for effect in jaxpr.jaxpr.effects if isinstance(effect, kind)}
    return [value for variable, value in values.items() if variable in written]


def is_export(lower_options: dict[str, Any]) -> bool:
    return bool(getattr(lower_options.get("_private_parameters"), "for_export", False))


def hoisted_constants(jaxpr: Any) -> tuple[Any, ...]:
    """The arrays that a closed jaxpr's module takes as leading arguments, if this JAX tells."""
    find = getattr(_private("core"), "jaxpr_const_args", None)
    return tuple(array for array, _ in find(jaxpr.jaxpr)) if find else ()


def is_for_export(lowering_parameters: Any) -> bool:
    return bool(lowering_parameters.for_export)


def first_to_say(key: str, text: str) -> str:
    """The text that some process of the job first gave for `key`. It waits for none of them."""
    client = _private("distributed").global_state.client
    if client is None:  # As on a TPU pod whose runtime joins the hosts by itself.
        return text
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is there already.
        client.key_value_set(key, text)
    return str(client.blocking_key_value_get(key, 60_000))


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value is known to differ."""
    return frozenset(getattr(getattr(aval, "mat", None), "varying", ()))


def register_batching(primitive: Any, rule: Callable[..., Any]) -> None:
    _private("interpreters.batching").fancy_primitive_batchers[primitive] = rule


def vmap_axis_first(value: Any, dimension: int | None, axis: Any) -> Any:
    move = _private("interpreters.batching").bdim_at_front
    return move(value, dimension, axis.size, axis.explicit_mesh_axis)


def lower_per_platform(ctx: Any, rule: Any, values: Sequence[Any], **params: Any) -> Any:
    """`rule(platform, ctx, *values, **params)`, for each platform that is being lowered for."""
    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) == 1:
        return rule(platforms[0], ctx, *values, **params)
    rules: Any = {platform: functools.partial(rule, platform) for platform in platforms}
    ctx.avals_out = list(ctx.avals_out)  # JAX gives an uncached rule a tuple, and fails on it here.
    effects = _private("core").positional_effects(params["jaxpr"])
    lower = _private("interpreters.mlir").lower_per_platform
    return lower(ctx, "precision_lower", rules, None, effects, *values, **params)


def functions_made_for(ctx: Any) -> dict[Any, Any]:
    """A cache that lasts while one module is written."""
    return ctx.module_context.cached_primitive_lowerings  # type: ignore[no-any-return]


def context_for(module: ir.Module, ctx: Any, parameters: Any) -> Any:
    """A module context like `ctx`'s, with no caches, whose new functions go into `module`."""
    return ctx.module_context.replace(
        module=module,
        ip=ir.InsertionPoint(module.body),
        symbol_table=ir.SymbolTable(module.operation),
        lowering_cache={},
        cached_primitive_lowerings={},
        lowering_parameters=parameters,
        platforms=ctx.platforms or ctx.module_context.platforms,
    )


def keeping_unreduced(ctx: Any, result: ir.Value) -> ir.Value:
    """JAX wants each op that gives a partial sum to end in a constraint that says so."""
    (aval,) = ctx.avals_out
    constrain = _private("interpreters.mlir").lower_with_sharding_in_types
    return constrain(ctx, result, aval) if aval.sharding.spec.unreduced else result


def give_tokens_a_sharding(ctx: Any) -> None:
    """In jax 0.11.2, a jit inside another asks each result for its sharding, even a token."""
    core = _private("core")
    if any(aval is core.abstract_token for aval in ctx.avals_out):
        token = core.AbstractToken()
        token.sharding = core.ShapedArray((), bool).sharding
        ctx.avals_out = [token if aval is core.abstract_token else aval for aval in ctx.avals_out]


def with_rules(parameters: Any, rules: Sequence[tuple[Any, Any]]) -> Any:
    """Lowering parameters under which `rules` come before JAX's own."""
    overrides = (*rules, *(parameters.override_lowering_rules or ()))
    return dataclasses.replace(parameters, override_lowering_rules=overrides)


def with_parameters(ctx: Any, parameters: Any) -> Any:
    context = ctx.module_context.replace(lowering_parameters=parameters, lowering_cache={})
    return ctx.replace(module_context=context)


class Proxy:
    """Leaves the slots of JAX's class unset, so that each is read from the real object."""

    _real: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":
            raise AttributeError(name)
        return getattr(self._real, name)


class SavedCompiled(Proxy):
    """A `jax.stages.Compiled` of which `serialize_executable` saves what `for_saving` gives."""

    def for_saving(self) -> Any:
        raise NotImplementedError

    @property
    def _executable(self) -> Any:
        return _SavedExecutable(self._real._executable, self.for_saving)


class _SavedExecutable(Proxy):
    def __init__(self, real: Any, for_saving: Callable[[], Any]) -> None:
        self._real, self.for_saving = real, for_saving

    @property
    def _unloaded_executable(self) -> Any:
        return self.for_saving()


def unloaded_executable(compiled: Any) -> tuple[Any, int]:
    """What `serialize_executable` saves, and how many constants lead its operands."""
    return compiled._executable._unloaded_executable, len(compiled._params.const_args)


class ExecutableWithInput(Proxy):
    """An executable, loaded or not, whose caller leaves out the operands that `supplied` gives."""

    _constants: int

    def supplied(self) -> Sequence[Any]:
        raise NotImplementedError

    def load(self) -> Any:
        loaded = copy.copy(self)
        loaded._real = self._real.load()
        return loaded

    @property
    def _unloaded_executable(self) -> Any:
        unloaded = copy.copy(self)
        unloaded._real = self._real._unloaded_executable
        return unloaded

    def create_cpp_call(self, *_: Any) -> None:
        """JAX then goes through `call`."""

    def call(self, *operands: Any) -> Any:
        first = self._constants
        return self._real.call(*operands[:first], *self.supplied(), *operands[first:])
