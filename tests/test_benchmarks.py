import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.check import false_alarms
from benchmarks.models import workloads
from benchmarks.models.transformer import Config
from benchmarks.speed import attention, suite


def test_the_table_has_a_row_for_each_workload(monkeypatch, capsys):
    small = Config(layers=1, width=64, vocabulary=64, length=8)
    monkeypatch.setattr(workloads, "Config", lambda: small)
    suite.main(["tiny", "decode-1-bf16", "--rounds=2", "--matmul=all"])
    rows = re.findall(r"\| (\S+) +\|.*×.*\| ([\d.]+)% / ([\d.]+)% +\|", capsys.readouterr().out)
    assert [name for name, *_ in rows] == ["tiny", "decode-1-bf16"]
    assert all(0 < float(error) < 10 for _, *errors in rows for error in errors)


def test_the_attention_table_has_a_row_for_a_spelling(monkeypatch, capsys):
    monkeypatch.setattr(attention, "LAYERS", 1)
    attention.main(["scan", "--length=16", "--rounds=1", "--no-torch"])
    (error,) = re.findall(r"\| scan .* MiB .* (\S+) +\|", capsys.readouterr().out)
    assert float(error) < 0.05


@pytest.mark.slow
def test_on_device_needs_only_jax_and_optax_and_outlasts_a_crash(tmp_path):
    for absent in ("psutil", "tqdm", "flatbuffers", "pytest"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, numpy\nnumpy.corrcoef = lambda *_: os._exit(1)"
    )
    environment = {"PYTHONPATH": str(tmp_path)}
    script = Path(suite.__file__).parents[1] / "on_device.py"
    sections, cases = ["rounding", "attention"], ["no bias", "independence", "cross", "sink"]
    command = [sys.executable, script, "--small", "--sections", *sections, "--only", *cases]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | environment).returncode == 1
    table = (tmp_path / "on_device.md").read_text("utf-8")
    assert re.findall(r"\| (holds|FAILS) +\|$", table, re.M) == ["holds", "FAILS", "holds", "holds"]
    assert table.count("(tiled)") == 4


@pytest.mark.checked
def test_the_table_of_false_alarms_has_a_row_for_each_state(capsys):
    assert false_alarms.main(["vae", "--steps=3"]) == 0
    assert re.findall(r"\| vae +\| (\w+) .* 100% +\| \d+%", capsys.readouterr().out) == [
        "f32",
        "bf16",
    ]
