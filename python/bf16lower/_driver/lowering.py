"""Lower a body into a module of its own, run the passes on that, and call the result."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from bf16lower._driver import compat
from bf16lower._driver.body import Call
from bf16lower._driver.missing_kernels import widening_rules
from bf16lower_passes.analysis.program import Caller
from bf16lower_passes.declarations import Pass, Pipeline
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.report import Report
from bf16lower_passes.targets import detect_target
from bf16lower_passes.transforms.gate_roundings import with_gates

_reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def collecting_reports() -> Iterator[list[Report]]:
    """Collect a report for each body that this thread lowers, the outermost last."""
    reports: list[Report] = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)


def lower(ctx: Any, *values: Any, body: Any, call: Call) -> Any:
    return compat.lower_per_platform(ctx, _lower_for, values, body=body, call=call)


def _lower_for(platform: str, ctx: Any, *values: Any, body: Any, call: Call) -> Any:
    tokens = compat.ordered_tokens(ctx)
    count = len(body.in_avals)
    inputs = [*values[:count], *ctx.dim_var_values, *tokens.values(), *values[count:]]
    try:
        module = _emit(ctx, body, call, inputs, ())
    except (NotImplementedError, TypeError, ValueError, KeyError) as error:
        try:
            module = _emit(ctx, body, call, inputs, widening_rules(body, ctx))
        except Exception:
            raise error from None
    module = _rewrite(module, platform, body, call, _hides_shardings(ctx, call, values[:count]))
    entry = _entry(module)
    for name in ("arg_attrs", "res_attrs"):  # They were there for the passes only.
        del entry.attributes[name]
    result_types = entry.type.results
    context = ctx.module_context
    name = mlir.merge_mlir_modules(context.module, "precision_lower", module, context.symbol_table)
    results = list(func.CallOp(result_types, ir.FlatSymbolRefAttr.get(name), inputs).results)
    count = len(body.out_avals)
    compat.set_tokens(ctx, dict(zip(tokens, results[count:], strict=True)))
    return results[:count]


def _rewrite(
    module: ir.Module, platform: str, body: Any, call: Call, hides_shardings: bool
) -> ir.Module:
    target = call.target or detect_target(platform)
    # Results have their types by now, so none can be widened.
    pipeline = Pipeline.of(call.policy, target=target, state=call.state, widen_results=False)
    caller = Caller(
        name=call.name,
        seed=call.seed,
        key=call.key,
        lanes=call.lanes,
        scalars=tuple(n for n, operand in enumerate(call.operands) if operand.is_scalar),
        manual_axes=call.manual_axes,
        varying=tuple(map(compat.varying_axes, body.in_avals)),
        id_prefix=call.id_prefix,
        hides_shardings=hides_shardings,
    )
    if call.inspect is not None:
        call.inspect(module, pipeline, caller)
        return module
    passes: Sequence[Pass] = [pipeline] if call.gated is None else with_gates(pipeline, call.gated)
    outcome = run_passes(module, passes, caller=caller)
    reports = _reports.get()
    if reports is not None:
        reports.append(Report(call.name, call.policy, target, outcome.decisions))
    return outcome.module


def _entry(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _emit(
    ctx: Any, body: Any, call: Call, inputs: Sequence[ir.Value], overrides: Sequence[Any]
) -> ir.Module:
    """A module whose entry takes the operands, then dimensions, tokens and the key."""
    module = ir.Module.create()
    outer = ctx.module_context.module.operation.attributes
    for name in outer:
        module.operation.attributes[name] = outer[name]
    types = [value.type for value in inputs]
    entry = func.FuncOp("main", (types, []), ip=ir.InsertionPoint(module.body))
    paths = [operand.path for operand in call.operands]
    paths += [""] * (len(inputs) - len(paths))
    block = entry.add_entry_block([ir.Location.name(path) for path in paths])
    arguments = iter(block.arguments)
    operands = [next(arguments) for _ in body.in_avals]
    dim_vars = [next(arguments) for _ in ctx.dim_var_values]
    tokens = {effect: next(arguments) for effect in compat.ordered_tokens(ctx)}
    with ir.InsertionPoint(block):
        results, ends = compat.lower_jaxpr(ctx, module, body, operands, dim_vars, tokens, overrides)
        func.ReturnOp(results + ends)
    result_types = [value.type for value in results + ends]
    entry.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, result_types))
    _describe_arguments(entry, call, inputs)
    _describe_results(entry, call)
    return module


def _describe_arguments(entry: Any, call: Call, inputs: Sequence[ir.Value]) -> None:
    described: list[dict[str, Any]] = [{} for _ in inputs]
    for attributes, operand, value in zip(described, call.operands, inputs, strict=False):
        if operand.is_donated:
            attributes["jax.buffer_donor"] = ir.BoolAttr.get(True)
        if (sharding := _sharding_of(value)) is not None:
            attributes["sdy.sharding"] = sharding
    entry.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, described)))


def _describe_results(entry: Any, call: Call) -> None:
    described: list[dict[str, Any]] = [{} for _ in entry.type.results]
    for attributes, path in zip(described, call.result_paths, strict=False):
        attributes["jax.result_info"] = ir.StringAttr.get(path)
    outer = ir.InsertionPoint.current.block.owner.operation
    # Where the caller returns just what we do, its results' shardings are ours.
    if "res_attrs" in outer.attributes and outer.opview.type.results == entry.type.results:
        for attributes, given in zip(described, outer.attributes["res_attrs"], strict=True):
            if "sdy.sharding" in given:
                attributes["sdy.sharding"] = given["sdy.sharding"]
    entry.attributes["res_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, described)))


def _hides_shardings(ctx: Any, call: Call, operands: Sequence[ir.Value]) -> bool:
    if call.manual_axes:
        sizes = ctx.module_context.axis_context.mesh.shape
        return any(size > 1 for axis, size in sizes.items() if axis not in call.manual_axes)
    return any(map(_is_hidden, operands))


def _is_hidden(value: ir.Value) -> bool:
    """Whether an array's sharding depends on ops that the passes will not see."""
    if not getattr(value.type, "shape", None) or _sharding_of(value) is not None:
        return False
    owner = value.owner
    if not isinstance(owner, ir.Block):
        return bool(owner.operation.name != "stablehlo.constant")
    attributes = owner.owner.attributes
    return "sym_name" not in attributes or attributes["sym_name"].value != "main"


def _sharding_of(value: ir.Value) -> Any:
    owner = value.owner
    if not isinstance(owner, ir.Block):
        is_constraint = owner.operation.name == "sdy.sharding_constraint"
        return owner.attributes["sharding"] if is_constraint else None
    attributes = owner.owner.attributes
    if "arg_attrs" not in attributes:
        return None
    given = attributes["arg_attrs"][ir.BlockArgument(value).arg_number]
    return given["sdy.sharding"] if "sdy.sharding" in given else None  # noqa: SIM401
