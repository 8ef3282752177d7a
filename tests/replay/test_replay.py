import shutil

import pytest

import replay


@pytest.mark.slow
@pytest.mark.skipif(replay.git("rev-parse", "HEAD").returncode, reason="it needs a git checkout")
def test_it_shows_the_outputs_that_differ(tmp_path, monkeypatch, capsys):
    code, start = tmp_path / "edited", replay.start_lowering
    for folder in replay.SOURCES:
        shutil.copytree(replay.ROOT / folder, code / folder)
    targets = code / "passes" / "bf16lower_passes" / "targets.py"
    with targets.open("a", encoding="utf-8") as file:
        file.write('HARDWARE["gpu-old"] = HARDWARE["gpu"]\n')

    def start_lowering(source, output, only):
        """The working tree stands in for the commit, and its edited copy for the working tree."""
        return start(code if source == replay.ROOT else replay.ROOT, output, only)

    monkeypatch.setattr(replay, "start_lowering", start_lowering)
    assert replay.main(["HEAD", "--only=workload-mlp", f"--folder={tmp_path}"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["workload-mlp.gpu-old.json", "workload-mlp.gpu-old.mlir"]
    assert lines[2].startswith("2 of 12 outputs differ")


def test_it_names_a_commit_that_does_not_exist(capsys):
    with pytest.raises(SystemExit):
        replay.main(["no-such-commit"])
    assert "no-such-commit is no commit" in capsys.readouterr().err
