"""Bad input gets one message and exit status 1, and leaves the output file as it was."""

import gzip
import os
import random
import subprocess

import pytest
from opt_runner import COMMAND, attempt, command, opt, the_error
from opt_samples import ELIDED_HLO, FORCED, MATMUL, SGD_HLO, matmul_as

from bf16lower_tools import limits
from bf16lower_tools.formats.detect import FORMATS


@pytest.fixture
def refusal(tmp_path):
    def refuse(content, *flags, run=attempt):
        source, output = tmp_path / "model", tmp_path / "output"
        if content is not None:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        output.write_text("precious")
        message = the_error(run(source, "-o", output, *flags))
        assert output.read_text() == "precious"
        assert {path.name for path in tmp_path.iterdir()} <= {"model", "output"}
        return message.removeprefix(f"{tmp_path}{os.sep}")

    return refuse


def test_a_missing_file(refusal):
    assert refusal(None).startswith("model: error: cannot read the input (No such file")


@pytest.mark.parametrize(
    "content", ['#loc1 = loc("a.py":1:2)\n', "!x = tensor<f32>\n", "module {}"]
)
def test_a_module_with_no_function(content, refusal):
    assert "has no function to rewrite" in refusal(content, "--bf16-pipeline")


def test_a_directory(refusal, tmp_path):
    (tmp_path / "model").mkdir()
    assert "is a directory" in refusal(None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (" \n\t\n", "is empty"),
        ("// nothing\n", "only comments"),
        (random.Random(0).randbytes(5000), "is not MLIR"),
        (bytes(5000), "is not MLIR"),
        (gzip.compress(MATMUL.encode()), "unpack it"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("Dear reader,\n", "model:1:1: error:"),
    ],
    ids=["empty", "blank", "comments", "random", "zeros", "gzip", "lfs", "prose"],
)
def test_a_file_that_holds_no_module(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_truncated_file(refusal, kind, share):
    whole = matmul_as(kind)
    message = refusal(whole[: int(len(whole) * share)])
    assert " again" in message
    assert "--debug" not in message


def test_bytecode_that_a_shell_saved_as_text(refusal):
    mangled = matmul_as("portable").decode("cp437").encode("utf-16")
    assert "saved as text" in refusal(mangled)


def test_invalid_ir_is_located(refusal):
    syntax = refusal(MATMUL.replace("tanh %0", "tanh %9"))
    assert syntax.startswith("model:5:25: error: use of undeclared SSA value")
    semantics = refusal(MATMUL.replace("[1] x [0]", "[0] x [0]"))
    assert semantics.startswith("model:3:10: error: contracting dimension sizes must match")
    assert refusal(SGD_HLO.replace("multiply", "multiplie")).startswith("model:8:")


def test_hlo_with_mismatched_shapes(refusal):
    message = refusal(SGD_HLO.replace("g = f32[64,16]", "g = f32[64,17]"), run=command)
    assert "--debug" not in message


def test_an_artifact_from_a_newer_stablehlo(refusal):
    artifact = matmul_as("portable").replace(b"StableHLO_v1.", b"StableHLO_v9.", 1)
    assert "newer than this jaxlib's" in refusal(artifact)
    export = matmul_as("jax-export").replace(b"StableHLO_v1.", b"StableHLO_v9.", 1)
    assert "newer than this jaxlib's" in refusal(export)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--bf16-autocats"], "the nearest is --bf16-autocast"),
        (["--pass-pipeline=builtin.module(bf16-pipline)"], "the nearest is 'bf16-pipeline'"),
        (["--pass-pipeline=builtin.module(cse"], "write it like"),
        (["--bf16-autocast=matmull=all"], "the nearest is 'matmul'"),
        (["--bf16-autocast=matmul=al"], "the nearest is 'all'"),
        (["--bf16-autocast=matmul"], "write matmul=auto|all|off"),
        (["--bf16-autocast=keep='a"], "close it"),
        (["--bf16-pipeline=upcast=maybe"], "use true or false"),
        (["--bf16-pipeline=state=-1"], "use a whole number"),
        (["--bf16-pipeline", "matmul=all"], "quote a pass's options"),
        (["--target=cpu"], "write --bf16-pipeline='target=...'"),
        (["--split-inputfile"], "the nearest is --split-input-file"),
        (["--emit=portabel"], "the nearest is 'portable'"),
        (["--emit"], "needs a value"),
        (["--emit=hlo", "--emit-bytecode"], "drop one"),
        (["--emit=hlo", "--report"], "drop --report or --emit"),
        (["--report=jsno"], "the nearest is 'json'"),
        (["--tolerance=0.1"], "add --check"),
        (["--check", "--tolerance=nan"], "use a number"),
        (["--policy=absent.json"], "Policy.save"),
        (["--cse=speed=3"], "check its options"),
        (["--bf16-store-state=state=7"], "7"),
    ],
)
def test_a_wrong_command_line(refusal, flags, remedy):
    assert remedy in refusal(MATMUL, *flags)


def test_elided_hlo_constants_are_refused_but_can_be_reported(refusal):
    message = refusal(ELIDED_HLO, FORCED)
    assert message.startswith("model:5:23: error: this constant was elided")
    assert "--xla_dump_large_constants" in message
    assert "narrowed" in opt(FORCED, "--report=json", stdin=ELIDED_HLO).text
    assert "elided" in refusal(ELIDED_HLO, "--report", "--check")


def test_a_comment_that_mentions_an_elided_constant_is_not_one():
    commented = "// was: w = f32[64,16] constant({...})\n" + SGD_HLO
    assert opt(stdin=commented).text == opt(stdin=SGD_HLO).text


def test_a_file_past_the_size_limit(refusal, tmp_path):
    with open(tmp_path / "model", "wb") as sparse:
        sparse.truncate(limits.MAX_INPUT_BYTES + 1)
    assert "past the limit of 4 GiB" in refusal(None)


def nested_cases(depth):
    opening = '%r{} = "stablehlo.case"(%i) ({{\n'
    closing = "stablehlo.return {} : tensor<i32>\n}}) : (tensor<i32>) -> tensor<i32>\n"
    inner = [*(f"%r{level}" for level in range(1, depth)), "%i"]
    body = [*map(opening.format, range(depth)), *map(closing.format, reversed(inner))]
    return (
        "func.func @main(%i: tensor<i32>) -> tensor<i32> {\n"
        f"{''.join(body)}return %r0 : tensor<i32>\n}}"
    )


def test_nesting_works_up_to_the_limit_and_is_refused_past_it(refusal):
    deepest = limits.MAX_REGION_DEPTH - 1  # The function's body is the first level.
    assert opt(FORCED, stdin=nested_cases(deepest)).text.count("stablehlo.case") == deepest
    assert "regions nest past the limit of 100" in refusal(nested_cases(deepest + 1))


@pytest.mark.parametrize(
    "text", ["module attributes {a.b = @} {}", "HloModule m\nENTRY e { p = @ parameter(0) }"]
)
def test_brackets_that_would_overflow_the_stack(refusal, text):
    pair = "()" if "Hlo" in text else "[]"
    deep = text.replace("@", pair[0] * 200_000 + pair[1] * 200_000)
    assert "brackets nest past the limit of 1000" in refusal(deep)


def test_many_shardings_are_not_taken_for_brackets():
    lines = [f"p{n} = f32[4] parameter({n}), sharding={{devices=[2]<=[2]}}" for n in range(1100)]
    assert "%arg1099" in opt(stdin="HloModule wide\nENTRY e {\n" + "\n".join(lines) + "\n}").text


def test_a_symbol_that_is_not_utf8(refusal):
    assert "is not UTF-8" in refusal(MATMUL.replace("@main", r'@"\E8"'), FORCED)


def test_a_function_that_calls_itself(refusal):
    text = "func.func @main() { call @main() : () -> ()\n return }"
    assert "calls itself" in refusal(text, FORCED)


def test_an_output_that_cannot_be_written(tmp_path):
    assert "is a directory" in the_error(attempt("-o", tmp_path, stdin=MATMUL))
    assert "does not exist" in the_error(attempt("-o", tmp_path / "a" / "b", stdin=MATMUL))


def test_the_output_may_be_the_input(tmp_path):
    path = tmp_path / "model.mlir"
    path.write_text(MATMUL)
    run = command(path, FORCED, "-o", path)
    assert (run.status, run.data, run.messages) == (0, b"", "")
    assert path.read_text() == opt(FORCED, stdin=MATMUL).text


@pytest.mark.parametrize("flag", [FORCED, "--help"])
def test_a_closed_pipe_is_quiet(flag):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(
            [COMMAND, flag], input=MATMUL.encode(), stdout=closed, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (0, b"")
