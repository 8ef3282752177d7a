"""Help, policies and reports. The flags that bf16-opt shares with mlir-opt have lit tests."""

import dataclasses
import json
import subprocess
import sys

import pytest
from opt_runner import attempt, opt, the_error
from opt_samples import FORCED, MATMUL

from bf16lower_passes.declarations import PASSES, Autocast, Pipeline
from bf16lower_passes.policy import Policy
from bf16lower_tools.arguments import parse_arguments
from bf16lower_tools.pass_options import StockPass


def test_help_imports_neither_jax_nor_mlir():
    script = (
        "import sys; from bf16lower_tools.main import main; main(['--help']);"
        "print(sorted({'jax', 'jaxlib', 'numpy'} & set(sys.modules)))"
    )
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert text.startswith("usage: bf16-opt")
    assert text.endswith("\n[]\n")


@pytest.mark.parametrize("kind", PASSES)
def test_help_lists_a_pass_with_its_options(kind):
    entry = opt("--help").text.partition(f"\n  --{kind.flag()} ")[2].partition("\n  --")[0]
    listed = [line.split()[0].partition("=")[0] for line in entry.splitlines() if line[6:7].strip()]
    assert listed == [field.name for field in dataclasses.fields(kind)]


def test_version_names_what_decides_which_files_are_read():
    import jaxlib

    assert f"(jaxlib {jaxlib.__version__}, StableHLO 1." in opt("--version").text


def test_options_of_every_type_are_parsed():
    options = 'upcast=false min-collective-bytes=8 widen_results keep="a b,matmul#1" state=0,2'
    expected = Pipeline(
        upcast=False,
        min_collective_bytes=8,
        widen_results=True,
        keep=("a b", "matmul#1"),
        state=(0, 2),
    )
    assert parse_arguments([f"--bf16-pipeline={options}"]).steps == (expected,)
    in_pipeline = f"--pass-pipeline=builtin.module(bf16-pipeline{{{options}}})"
    assert parse_arguments([in_pipeline]).steps == (expected,)


def test_an_empty_state_list_is_not_the_default():
    assert parse_arguments(["--bf16-pipeline=state="]).steps == (Pipeline(state=()),)


def test_passes_run_in_the_order_given():
    words = ["-cse", "--pass-pipeline", "builtin.module(func.func(inline),bf16-autocast)", "--cse"]
    cse = StockPass("cse")
    assert parse_arguments(words).steps == (cse, StockPass("inline"), Autocast(), cse)


def test_a_policy_gives_defaults_that_options_override(tmp_path):
    path = tmp_path / "policy.json"
    Policy(compute="float16", matmul="all").save(path)
    assert "xf16>" in opt("--policy", path, stdin=MATMUL).text
    assert "xf16>" in opt("--policy", path, "--bf16-autocast", stdin=MATMUL).text
    overridden = opt("--bf16-pipeline=compute=bfloat16", "--policy", path, stdin=MATMUL)
    assert overridden.text == opt(FORCED, stdin=MATMUL).text


def test_a_file_that_is_no_policy(tmp_path):
    path = tmp_path / "policy.json"
    path.write_text("{}")
    assert "not a saved policy" in the_error(attempt("--policy", path, stdin=MATMUL))


def test_the_json_report_is_versioned_and_points_into_the_file(tmp_path):
    path = tmp_path / "layer.mlir"
    path.write_text(MATMUL)
    report = json.loads(opt(path, FORCED, "--report=json").text)
    assert (report["format"], report["version"], report["target"]) == ("bf16lower-report", 1, "gpu")
    assert report["policy"]["matmul"] == "all"
    assert report["totals"]["narrowed_share"] == 1
    (decision,) = report["decisions"]
    assert decision["source"] == {"file": str(path), "line": 3, "column": 10}
    assert decision["flops"] == 2 * 8 * 64 * 16


def test_a_report_points_into_a_file_of_bare_functions(tmp_path):
    path = tmp_path / "layer.mlir"
    path.write_text("\n".join(["func.func private @helper()", *MATMUL.splitlines()[1:-1]]))
    (decision,) = json.loads(opt(path, FORCED, "--report=json").text)["decisions"]
    assert decision["source"] == {"file": str(path), "line": 3, "column": 10}


def test_a_report_takes_the_place_of_the_ir(tmp_path):
    text = opt("--report", stdin=MATMUL).text
    assert "<stdin>" in text
    assert "func.func" not in text
    assert opt("--report=html", "-o", tmp_path / "report.html", stdin=MATMUL).data == b""
    assert "</html>" in (tmp_path / "report.html").read_text()
