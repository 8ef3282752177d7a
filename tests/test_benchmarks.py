import re

import attention
import speed
import workloads
from transformer import Config


def test_the_table_has_a_row_for_each_workload(monkeypatch, capsys, quick_compiles):
    small = Config(layers=1, width=64, vocabulary=64, length=8)
    monkeypatch.setattr(workloads, "Config", lambda: small)
    speed.main(["tiny", "decode-1-bf16", "--rounds=2", "--no-torch", "--matmul=all"])
    rows = re.findall(r"\| (\S+) +\|.*×.*\| ([\d.]+)% / ([\d.]+)% +\|", capsys.readouterr().out)
    assert [name for name, *_ in rows] == ["tiny", "decode-1-bf16"]
    assert all(0 < float(error) < 10 for _, *errors in rows for error in errors)


def test_the_attention_table_has_a_row_for_a_spelling(monkeypatch, capsys, quick_compiles):
    monkeypatch.setattr(attention, "LAYERS", 1)
    attention.main(["scan", "--length=16", "--rounds=1", "--no-torch"])
    (error,) = re.findall(r"\| scan .* MiB .* (\S+) +\|", capsys.readouterr().out)
    assert float(error) < 0.05
