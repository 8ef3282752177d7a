import re

import attention
import speed
import workloads
from transformer import Config


def test_the_table_has_a_row_for_each_contestant(monkeypatch, capsys, quick_compiles):
    small = Config(layers=1, width=64, vocabulary=64, length=8)
    monkeypatch.setattr(workloads, "Config", lambda: small)
    speed.main(["tiny", "decode-1-bf16", "--rounds=2", "--no-torch", "--matmul=all"])
    rows = re.findall(r"\| +([^|]+?) +\|[^|]+\| [\d.]+× .* ([\d.]+)% +\|", capsys.readouterr().out)
    names = ["f32", "bf16 by hand", "jmp", "bf16lower", "f32", "bf16 as written", "bf16lower"]
    assert [name for name, _ in rows] == names
    assert all((float(error) == 0) == (name == "f32") and float(error) < 10 for name, error in rows)


def test_the_attention_table_has_a_row_for_a_spelling(monkeypatch, capsys, quick_compiles):
    monkeypatch.setattr(attention, "LAYERS", 1)
    attention.main(["scan", "--length=16", "--rounds=1", "--no-torch"])
    (error,) = re.findall(r"\| scan .* MiB .* (\S+) +\|", capsys.readouterr().out)
    assert float(error) < 0.05
