"""Every format is recognized by its content, and can be written."""

import codecs
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from opt_runner import attempt, opt, the_error
from opt_samples import FORCED, MATMUL, SGD_HLO, matmul_as

from bf16lower_tools.compat import make_context
from bf16lower_tools.formats.detect import FORMATS, detect

NARROWED = "(tensor<8x64xbf16>, tensor<64x16xbf16>) -> tensor<8x16xf32>"


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("destination", FORMATS)
def test_any_format_converts_to_any_other(source, destination):
    written = opt(FORCED, f"--emit={destination}", stdin=matmul_as(source)).data
    assert detect(written)[0] == destination
    assert NARROWED in opt(stdin=written).text


def test_generic_text_reads_as_pretty_text_does():
    generic = opt("--mlir-print-op-generic", stdin=MATMUL).text
    assert '"stablehlo.dot_general"' in generic
    assert opt(FORCED, stdin=generic).text == opt(FORCED, stdin=MATMUL).text


SAVED = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "code page": lambda text: f"// modèle\n{text}".encode("cp1252"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines first": lambda text: f"\n\n  {text}".encode(),
    "non-ASCII comment": lambda text: f"// 模型 naïve\n{text}".encode(),
}


@pytest.mark.parametrize("kind", ["mlir", "hlo"])
@pytest.mark.parametrize("way", SAVED)
def test_text_reads_the_same_however_it_was_saved(kind, way):
    clean = matmul_as(kind)
    assert opt(FORCED, stdin=SAVED[way](clean.decode())).text == opt(FORCED, stdin=clean).text


@pytest.mark.parametrize("kind", FORMATS)
def test_the_name_of_a_file_does_not_matter(kind, tmp_path):
    path = tmp_path / ("模型 naïve" + (".hlo" if kind == "mlir" else ".mlir"))
    path.write_bytes(matmul_as(kind))
    assert opt(path, FORCED).text == opt(FORCED, stdin=matmul_as(kind)).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_non_ascii_symbols_and_scopes_survive(encoding):
    text = MATMUL.replace("@main", '@"模型"').replace(
        "-> tensor<8x16xf32>\n", '-> tensor<8x16xf32> loc("tête/dot")\n'
    )
    report = opt("--bf16-autocast=keep=tête", "--report=json", stdin=text.encode(encoding))
    (decision,) = json.loads(report.text)["decisions"]
    assert (decision["action"], decision["scope"]) == ("kept", "tête")
    assert r'@"\E6\A8\A1\E5\9E\8B"' in opt(stdin=text.encode(encoding)).text


def test_locations_that_are_not_utf8_are_repaired():
    location = r'loc("t\C3\AAte/dot"("C:\\E8\\mod#le.py":4:1))'
    text = MATMUL.replace("-> tensor<8x16xf32>\n", f"-> tensor<8x16xf32> {location}\n")
    binary = opt("--emit=portable", stdin=text).data.replace(b"mod#le", b"mod\xe8le")
    for data in (text.replace("#", r"\E8"), binary):
        (decision,) = json.loads(opt(FORCED, "--report=json", stdin=data).text)["decisions"]
        assert (decision["scope"], decision["source"]["file"]) == ("tête", "C:\\E8\\mod\ufffdle.py")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("helper", ["", "func.func private @helper() { return }\n"])
def test_bare_functions_with_another_entry_name(kind, helper):
    function = "\n".join(MATMUL.splitlines()[1:-1]).replace("@main", "@forward")
    written = opt(FORCED, f"--emit={kind}", stdin=helper + function).data
    assert NARROWED in opt(stdin=written).text


def test_vhlo_text_is_upgraded_so_that_the_passes_see_it():
    with make_context():
        vhlo = str(ir.Module.parse(matmul_as("portable")))
    assert "vhlo.dot_general" in vhlo
    assert NARROWED in opt(FORCED, stdin=vhlo).text


def test_an_artifact_keeps_its_version():
    old = stablehlo.serialize_portable_artifact_str(MATMUL, "1.0.0")
    assert b"StableHLO_v1.0.0" in opt(FORCED, "--emit=portable", stdin=old).data[:32]


def length_delimited(number, payload):
    size, prefix = len(payload), bytearray([number << 3 | 2])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size]) + payload


def test_the_protos_that_xla_dumps_are_unwrapped():
    module = matmul_as("hlo-proto")
    hlo_proto = length_delimited(1, module) + length_delimited(3, b"")
    snapshot = length_delimited(1, hlo_proto) + length_delimited(4, b"cpu")
    assert opt(stdin=hlo_proto).text == opt(stdin=snapshot).text == opt(stdin=module).text


@pytest.mark.parametrize("kind", ["hlo", "hlo-proto"])
def test_hlo_donation_becomes_an_argument_attribute_and_comes_back(kind):
    written = opt(f"--emit={kind}", stdin=SGD_HLO).data
    assert "%arg0: tensor<64x16xf32> {tf.aliasing_output = 1 : i32}" in opt(stdin=written).text
    assert "input_output_alias={ {1}: (0, {}, may-alias) }" in opt("--emit=hlo", stdin=written).text


def test_hlo_buffer_donors_and_device_counts_come_back():
    text = SGD_HLO.replace(
        "input_output_alias={ {1}: (0, {}, may-alias) }",
        "buffer_donor={ (1, {}) }, replica_count=4",
    )
    assert "%arg1: tensor<64x16xf32> {jax.buffer_donor = true}" in opt(stdin=text).text
    header = opt("--emit=hlo", stdin=text).text.partition("\n")[0]
    assert "buffer_donor={ (1, {}) }" in header
    assert "replica_count=4" in header


def test_hlo_with_one_tuple_parameter_keeps_it():
    text = """HloModule tupled, input_output_alias={ {0}: (0, {1}, may-alias) }
    ENTRY main {
      both = (f32[4], f32[4]) parameter(0)
      a = f32[4] get-tuple-element(both), index=0
      b = f32[4] get-tuple-element(both), index=1
      sum = f32[4] add(a, b)
      ROOT result = (f32[4]) tuple(sum)
    }"""
    assert "%arg1: tensor<4xf32> {tf.aliasing_output = 0 : i32}" in opt(stdin=text).text
    header = opt("--emit=hlo", stdin=text).text.partition("\n")[0]
    assert "{((f32[4]{0}, f32[4]{0}))->(f32[4]{0})}" in header
    assert "{0}: (0, {1}, may-alias)" in header


def test_hlo_leaves_no_dead_functions_or_shapes_that_a_pass_would_make_stale():
    text = """HloModule reduced
    plus {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT sum = f32[] add(a, b)
    }
    ENTRY main {
      x = f32[4,8]{1,0} parameter(0)
      t = f32[8,4]{0,1} transpose(x), dimensions={1,0}
      zero = f32[] constant(0)
      ROOT total = f32[8] reduce(t, zero), dimensions={1}, to_apply=plus
    }"""
    module = opt(stdin=text).text
    assert module.count("func.func") == 1
    assert "xla_shape" not in module


def test_hlo_that_xla_has_optimized_is_narrowed():
    def layer(x, w):
        return jnp.tanh(jnp.einsum("abk,kn->nab", x * 2, w)) + 1

    dump = jax.jit(layer).lower(jnp.ones((2, 4, 64)), jnp.ones((64, 16))).compile().as_text()
    assert "fusion" in dump
    module = opt(FORCED, stdin=dump).text
    assert "mhlo.fusion" not in module
    assert "xbf16>) -> tensor<" in module
    assert "FAILED" not in opt(FORCED, "--check", stdin=dump).text


def test_a_bitcast_follows_the_layouts():
    text = """HloModule bits
    ENTRY main {
      x = f32[2,3]{0,1} parameter(0)
      ROOT y = s32[6]{0} bitcast(x)
    }"""
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    exported = export.deserialize(bytearray(opt("--emit=jax-export", stdin=text).data))
    np.testing.assert_array_equal(exported.call(x), x.ravel("F").view(np.int32))


def test_ops_newer_than_a_month_still_get_an_artifact():
    # jax 0.12.1 lowers this to an op that only its own version of StableHLO has.
    text = jax.jit(lambda key: jax.random.normal(key, (4,))).lower(jax.random.key(0)).as_text()
    assert detect(opt("--emit=portable", stdin=text).data)[0] == "portable"


def test_hlo_constants_are_written_whole():
    values = [number + 0.5 for number in range(200)]
    text = f"""func.func @main() -> tensor<200xf32> {{
      %0 = stablehlo.constant dense<{values}> : tensor<200xf32>
      return %0 : tensor<200xf32>
    }}"""
    assert "198.5, 199.5}" in opt("--emit=hlo", stdin=text).text


@pytest.mark.parametrize("kind", ["hlo", "hlo-proto"])
def test_stored_state_and_the_key_reach_the_hlo_signature(kind):
    source = SGD_HLO.replace("w = f32[64,16]{1,0}", "w = f32[64,16]{0,1}")
    written = opt("--bf16-store-state", f"--emit={kind}", stdin=source).data
    header = opt("--emit=hlo", stdin=written).text.partition("\n")[0]
    assert "(bf16[64,16]{0,1}, f32[64,16]{1,0}, u32[2]{0})->(f32[64,16]{1,0}, bf16[64,16]" in header
    assert "{1}: (0, {}, may-alias)" in header


def test_elided_resources_print_but_do_not_convert():
    text = """func.func @main() -> tensor<64xf32> {
      %0 = stablehlo.constant dense_resource<__elided__> : tensor<64xf32>
      return %0 : tensor<64xf32>
    }"""
    assert "dense_resource<__elided__>" in opt(FORCED, stdin=text).text
    for flag in ("--emit=hlo", "--emit=portable", "--emit=jax-export", "--check"):
        assert "were elided" in the_error(attempt(flag, stdin=text))


def test_quantized_types_are_read():
    kind = "tensor<4x!quant.uniform<i8:f32, 5.000000e-01>>"
    text = f"func.func @main(%x: {kind}) -> {kind} {{ return %x : {kind} }}"
    assert kind in opt(FORCED, stdin=text).text
