"""Write a module in any of the formats."""

from jaxlib.mlir import ir

from bf16lower_passes.pipeline import Outcome
from bf16lower_tools.arguments import Request
from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats import hlo, signature
from bf16lower_tools.formats.dialects import write_artifact
from bf16lower_tools.formats.reading import Input

_PLATFORMS = {"cpu": "cpu", "cpu-bf16": "cpu", "gpu": "cuda", "gpu-old": "cuda", "tpu": "tpu"}


def module_text(module: ir.Module, request: Request) -> str:
    text = module.operation.get_asm(
        enable_debug_info=request.mlir_print_debuginfo,
        print_generic_op_form=request.mlir_print_op_generic,
        use_local_scope=request.mlir_print_local_scope,
    )
    return text.rstrip("\n") + "\n"


def write_program(program: Input, outcome: Outcome, request: Request) -> bytes:
    module = outcome.module
    if request.emit == "mlir":
        return module_text(module, request).encode()
    if request.emit == "bytecode":
        return signature.bytecode(module)
    require_values(module, f"--emit={request.emit}")
    if request.emit == "portable":
        return write_artifact(module, program.version)
    if request.emit == "hlo":
        return hlo.write_text(module, program.tuples).encode()
    if request.emit == "hlo-proto":
        return hlo.write_proto(module, program.tuples)

    from bf16lower_tools.formats import exports

    if program.exported is None:
        if request.target not in _PLATFORMS:
            raise ToolError("an export must name its platform; pass target=cpu, gpu or tpu.")
        exported = exports.export_module(module, _PLATFORMS[request.target], program.version)
        return bytes(exported.serialize())
    if not outcome.changed:
        return program.serialized_export
    return exports.rewrite_export(
        program.exported, module, program.version, key_added=outcome.key_added
    )


def require_values(module: ir.Module, flag: str) -> None:
    if "dense_resource<__elided__>" in module.operation.get_asm(large_resource_limit=0):
        raise ToolError(
            f"{flag} needs the values of constants, and this module's were elided; export it "
            "again without eliding them, or use --report or --emit=mlir."
        )
