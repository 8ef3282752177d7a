"""HLO text and protos, with their donation and the tuples of their entry computation."""

import re
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from bf16lower_tools import compat
from bf16lower_tools.diagnostics import ToolError, gist, position
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.dialects import drop_import_residue
from bf16lower_tools.formats.mlir_errors import explained

_COMMENT_LINE = re.compile(r"^[ \t]*//.*", re.MULTILINE)
_ELIDED = re.compile(r"constant\(\s*\{\s*\.\.\.\s*\}\s*\)")
_OPAQUE = 'custom-call(), custom_call_target="elided_constant"'
_SYNTAX_ERROR = re.compile(r"was parsing (\d+):(\d+): error: (.*)")
_ALIAS = re.compile(r"\{([\d, ]*)\}: \((\d+), \{([\d, ]*)\}")
_DONOR = re.compile(r"\((\d+), \{([\d, ]*)\}\)")
_HEADER = re.compile(r"^[ \t]*HloModule\b.*", re.MULTILINE)
# A proto does not hold these, so they travel from text to text beside it.
_DEVICE_COUNTS = {"num_partitions": "mhlo.num_partitions", "replica_count": "mhlo.num_replicas"}
_LAYOUTS = "mhlo.xla_entry_computation_parameter_layouts"
_TILES = "mhlo.xla_entry_computation_parameter_tiles"


@dataclass(frozen=True)
class Tuples:
    """Where the entry computation has a tuple that MLIR's signature flattens."""

    arguments: bool = False
    result: bool = False


def read_text(text: str, *, needs_values: bool) -> tuple[ir.Module, Tuples]:
    text = _COMMENT_LINE.sub("", text)
    if elided := _ELIDED.search(text):
        if needs_values:
            raise ToolError(
                "this constant was elided as {...}, so its values are lost. Dump again with "
                "--xla_dump_large_constants, or use --report.",
                "",
                *position(text, elided.start()),
            )
        text = _ELIDED.sub(_OPAQUE, text)  # XLA would make values up, and the passes read them.
    try:
        proto = compat.hlo_text_to_proto(text)
    except (RuntimeError, ValueError) as error:
        remedy = "correct the HLO, or dump it again if it is cut short"
        if found := _SYNTAX_ERROR.search(str(error)):
            line, column = int(found[1]), int(found[2])
            raise ToolError(f"{gist(found[3])}; {remedy}.", "", line, column) from None
        raise ToolError(f"{gist(error)}; {remedy}.") from None
    module, tuples = read_proto(proto)
    header = _HEADER.search(text)
    for name, attribute in _DEVICE_COUNTS.items():
        if header and (count := re.search(rf"\b{name}=(\d+)", header[0])):
            module.operation.attributes[attribute] = _i32(int(count[1]))
    return module, tuples


def read_proto(proto: bytes) -> tuple[ir.Module, Tuples]:
    with explained(
        "XLA cannot convert this HLO to StableHLO", "dump it again, before optimization"
    ):
        header = compat.hlo_proto_to_text(proto, large_constants=False).partition("\n")[0]
        module = ir.Module.parse(compat.hlo_to_stablehlo(proto))
        shape = compat.hlo_program_shape(proto)
        _move_donation_to_arguments(module, header, shape)
        drop_import_residue(module)
    parameters = shape.parameter_shapes()
    is_one_tuple = len(parameters) == 1 and parameters[0].is_tuple()
    return module, Tuples(is_one_tuple, shape.result_shape().is_tuple())


def write_proto(module: ir.Module, tuples: Tuples) -> bytes:
    with explained("XLA cannot convert this module to HLO", "use --emit=mlir or --emit=portable"):
        return compat.bytecode_to_hlo_proto(
            signature.bytecode(signature.with_main(module)),
            tuple_arguments=tuples.arguments,
            tuple_result=tuples.result,
        )


def write_text(module: ir.Module, tuples: Tuples) -> str:
    text = compat.hlo_proto_to_text(write_proto(module, tuples), large_constants=True)
    header, _, body = text.partition("\n")
    attributes = module.operation.attributes
    for name, attribute in _DEVICE_COUNTS.items():
        if attribute in attributes and attributes[attribute].value > 1 and f"{name}=" not in header:
            header += f", {name}={attributes[attribute].value}"
    return f"{header}\n{body}"


def add_key_layout(module: ir.Module) -> None:
    """Extend the lists of parameter layouts, which imported HLO has, to the rounding key."""
    attributes = module.operation.attributes
    count = len(signature.entry_point(module).type.inputs)
    for name, entry in ((_LAYOUTS, "dense<0> : tensor<1xindex>"), (_TILES, "[]")):
        if name in attributes and len(attributes[name]) == count - 1:
            attributes[name] = ir.ArrayAttr.get([*attributes[name], ir.Attribute.parse(entry)])


def _move_donation_to_arguments(module: ir.Module, header: str, shape: Any) -> None:
    """Spell donation as JAX does, which is where the passes look for it."""
    leaves = [
        (number, *path)
        for number, parameter in enumerate(shape.parameter_shapes())
        for path in _leaf_paths(parameter)
    ]
    arguments = {path: index for index, path in enumerate(leaves)}
    results = {path: index for index, path in enumerate(_leaf_paths(shape.result_shape()))}
    main = signature.entry_point(module)
    if (len(arguments), len(results)) != (len(main.type.inputs), len(main.type.results)):
        return  # The importer kept a tuple whole, so its own attribute is the only spelling.
    attributes = signature.argument_attributes(main)
    for result, number, path in _ALIAS.findall(_section(header, "input_output_alias")):
        argument = arguments[(int(number), *_numbers(path))]
        attributes[argument]["tf.aliasing_output"] = _i32(results[_numbers(result)])
    for number, path in _DONOR.findall(_section(header, "buffer_donor")):
        argument = arguments[(int(number), *_numbers(path))]
        attributes[argument]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    if any(attributes):
        signature.set_argument_attributes(main, attributes)
    if "mhlo.input_output_alias" in module.operation.attributes:
        del module.operation.attributes["mhlo.input_output_alias"]


def _leaf_paths(shape: Any) -> list[tuple[int, ...]]:
    if not shape.is_tuple():
        return [()]
    parts = enumerate(shape.tuple_shapes())
    return [(index, *path) for index, part in parts for path in _leaf_paths(part)]


def _section(header: str, name: str) -> str:
    found = re.search(rf"\b{name}=\{{ (.*?) \}}", header)
    return found[1] if found else ""


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _i32(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value)
