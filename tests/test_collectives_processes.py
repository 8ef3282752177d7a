"""Real processes, joined by `jax.distributed` and gloo on loopback."""

import os
import re
import subprocess
import sys

import jax
import pytest

import multiprocess


def test_two_processes_keep_equal_weights_and_match_one_process_in_f32():
    command = [sys.executable, multiprocess.__file__, "--processes=2", "--steps=50", "--batch=64"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    line = r"process \d: loss (\S+), weights (\w+), sends (\d+) bytes a step in place of (\d+)"
    first, second = re.findall(line, output)
    assert first == second
    assert int(first[2]) < 0.55 * int(first[3])

    params, step = multiprocess.initial_params(), jax.jit(multiprocess.train_step)
    losses = []
    for number in range(50):
        params, loss = step(params, *multiprocess.batch(number, 64))
        losses.append(float(loss))
    assert float(first[0]) == pytest.approx(losses[-1], abs=1e-2)
    assert losses[-1] < losses[0] - 0.5, "or the match above would say nothing"


def test_one_worker_failing_stops_the_others(tmp_path, capfd):
    note = tmp_path / "pid"
    waits = 'echo $$ > "$0.new"; mv "$0.new" "$0"; exec sleep 600'
    fails = 'until [ -e "$0" ]; do sleep 0.05; done; exit 3'
    commands = [["sh", "-c", script, str(note)] for script in (waits, fails)]
    assert multiprocess.supervise(commands, dict(os.environ)) == 1
    assert "Worker 1 ended with 3" in capfd.readouterr().err
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)
