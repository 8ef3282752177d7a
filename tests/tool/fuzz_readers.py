"""Feed bf16-opt seeded mutations of small valid inputs, in each format.

    python tests/tool/fuzz_readers.py [--seed N] [--count N] [--save DIRECTORY]

Each run must succeed, or end with one error and exit status 1. The script prints those that do not.
"""

import argparse
import importlib
import random
import re
import sys
from collections import Counter
from pathlib import Path

from opt_runner import call_main
from opt_samples import FORCED, MATMUL, SGD_HLO

from bf16lower_tools.formats.detect import FORMATS

LOOP = """
func.func @main(%x: tensor<4x8xbf16> {tf.aliasing_output = 0 : i32} loc("x")) -> tensor<4x8xbf16> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %w = %x) : tensor<i32>, tensor<4x8xbf16>
  cond {
    %three = stablehlo.constant dense<3> : tensor<i32>
    %more = stablehlo.compare LT, %i, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %new = func.call @scaled(%w) : (tensor<4x8xbf16>) -> tensor<4x8xbf16>
    stablehlo.return %next, %new : tensor<i32>, tensor<4x8xbf16>
  }
  return %0#1 : tensor<4x8xbf16>
}
func.func private @scaled(%x: tensor<4x8xbf16>) -> tensor<4x8xbf16> {
  %zero = stablehlo.constant dense<0.0> : tensor<bf16>
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<4x8xbf16>, tensor<bf16>) -> tensor<4xbf16>
  %wide = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<4xbf16>) -> tensor<4x8xbf16>
  %0 = stablehlo.divide %x, %wide : tensor<4x8xbf16>
  return %0 : tensor<4x8xbf16>
}
"""
NUMBERS = [b"0", b"1", b"-1", b"7", b"65536", b"2147483648", b"9223372036854775807", b"1e999"]


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 1, 2, 8])):
        at, size = generator.randrange(len(data) or 1), generator.choice([1, 2, 4, 16, 64])
        other = generator.randrange(len(data) or 1)
        numbers = [found.span() for found in re.finditer(rb"\d+", data)] or [(at, at)]
        match generator.randrange(8):
            case 0 | 1:
                data[at : at + 1] = [byte ^ 1 << generator.randrange(8) for byte in data[at:][:1]]
            case 2:
                data[at : at + size] = generator.randbytes(size)
            case 3:
                data[at : at + size] = generator.choice([b"\0", b"\xff", b"\x7f"]) * size
            case 4:
                del data[at : at + size]
            case 5:
                data[at:at] = data[other : other + size]
            case 6:
                data[slice(*generator.choice(numbers))] = generator.choice(NUMBERS)
            case 7:
                del data[at:]
    return bytes(data)


def outcome_of(run):
    errors = [line for line in run.messages.splitlines() if ": warning: " not in line]
    if run.status == 0 and run.data and not errors:
        return "accepted"
    is_one_error = (run.status, run.data, len(errors)) == (1, b"", 1) and ": error: " in errors[0]
    if not is_one_error or "as a bug" in errors[0]:
        return "failed"
    return "contained" if "reading the input failed" in errors[0] else "refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="mutations for each format")
    parser.add_argument("--save", type=Path, help="write the inputs that fail here")
    options = parser.parse_args()

    # Each run forks from this process, so loading these once saves a second a run.
    for name in ("job", "formats.exports"):
        importlib.import_module(f"bf16lower_tools.{name}")
    failures = 0
    for kind in FORMATS:
        samples = [call_main(f"--emit={kind}", stdin=text) for text in (MATMUL, SGD_HLO, LOOP)]
        assert all(outcome_of(sample) == "accepted" for sample in samples), samples
        outcomes = Counter()
        for number in range(options.count):
            name = f"{kind}-{options.seed}-{number}"
            generator = random.Random(name)
            data = mutated(generator.choice(samples).data, generator)
            run = call_main(FORCED, stdin=data)
            outcome = outcome_of(run)
            outcomes[outcome] += 1
            if outcome == "failed":
                print(f"{name}: status {run.status}: {run.messages.strip()}", flush=True)
                if options.save:
                    options.save.mkdir(parents=True, exist_ok=True)
                    (options.save / name).write_bytes(data)
        print(
            f"{kind}:", ", ".join(f"{n} {what}" for what, n in sorted(outcomes.items())), flush=True
        )
        failures += outcomes["failed"]
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
