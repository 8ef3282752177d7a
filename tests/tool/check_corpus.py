"""Put a corpus of real modules through bf16-opt.

    python tests/tool/check_corpus.py [DIRECTORY] [--only PATTERN]

The directory holds `stablehlo-testdata/` (programs of openxla/stablehlo, with their expected
values), and `exports/` and `hlo/` (models). It defaults to ../shared/corpus, beside the repository.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from jaxlib.mlir import ir
from opt_runner import ROOT, attempt, opt, the_error

from bf16lower_passes.check.gaps import Digest, Expected
from bf16lower_passes.check.judge import Judge
from bf16lower_passes.targets import ACCELERATORS, TARGETS
from bf16lower_tools import compat
from bf16lower_tools.checking.execution import execute
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.detect import FORMATS

CORPUS = ROOT.parent / "shared" / "corpus"
FOLDERS = ("stablehlo-testdata", "exports", "hlo")
MODELS = ("resnet", "bert", "chess")
TOLERANCE = 2**-6  # Four roundings to bf16, all in the same direction.
LEAST_NARROWED_SHARE = 0.95


def relative_errors(before, after):
    judge = Judge([Expected.plain("", Digest.whole(array)) for array in before])
    return [verdict.error for verdict in judge.verdicts(list(map(Digest.whole, after)))]


def modules(corpus):
    return [path for folder in FOLDERS for path in sorted((corpus / folder).iterdir())]


def pipeline(target, matmul="all"):
    return f"--bf16-pipeline=target={target} matmul={matmul}"


def check_pipeline(path, targets=TARGETS):
    """The pipeline's output verifies, which reading it shows, and a second run changes nothing."""
    if (plain := attempt(path)).status:
        assert "this constant was elided" in the_error(plain), plain.messages
        for target in targets:
            assert json.loads(opt(path, pipeline(target), "--report=json").text)["decisions"]
        return "refused for an elided constant, and reported"
    for flag in (pipeline(target, matmul) for target in targets for matmul in ("auto", "all")):
        once = opt(path, flag).text
        assert opt(flag, stdin=once).text == once, f"a second {flag} changes it"
    return "verifies, and is stable"


def check_values(path, targets=TARGETS):
    """A test program still gives its expected values, or the same bits if no pass changed it."""
    original = opt(path).text
    try:
        before, expected = _actual_and_expected(original, legalize=False)
    except Exception:  # XLA has many ways to say that it does not support a program.
        return "not run by XLA"
    if max(relative_errors(expected, before)) > TOLERANCE:
        return "run wrongly by XLA"
    # Output for a CPU must run as it is. Output for an accelerator gets what --check adds.
    versions = {}
    for target in targets:
        text = opt(path, pipeline(target)).text
        versions[text] = versions.get(text, text != original) and target in ACCELERATORS
    for text, legalize in versions.items():
        after, _ = _actual_and_expected(text, legalize)
        if text == original:
            assert [a.tobytes() for a in after] == [b.tobytes() for b in before], "the bits differ"
        error = max(relative_errors(expected, after))
        assert error <= TOLERANCE, f"it is off by {error:.2e}"
    return "same bits" if list(versions) == [original] else "changed, within the tolerance"


def _actual_and_expected(text, legalize):
    """Run a test program, with the operands of its assertions as its results."""
    with compat.make_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        main = signature.entry_point(module)
        *ops, old_return = main.entry_block
        checked = [value for op in ops if _is_assertion(op) for value in op.operands]
        ir.Operation.create("func.return", operands=checked, ip=ir.InsertionPoint(old_return))
        old_return.erase()
        kind = ir.FunctionType.get([], [value.type for value in checked])
        main.attributes["function_type"] = ir.TypeAttr.get(kind)
        main.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get({})] * len(checked))
        results = execute(module, [], legalize=legalize)
    return results[0::2], results[1::2]


def _is_assertion(op):
    return "call_target_name" in op.attributes and op.call_target_name.value.startswith("check.")


def check_narrowing(path, formats=FORMATS):
    """Nearly all of a model's FLOPs are narrowed, as it came and in each format that holds it."""
    versions = {"as it came": path.read_bytes()}
    for kind in formats:
        converted = attempt(path, f"--emit={kind}")
        if converted.status:
            assert "elided" in the_error(converted), converted.messages
        else:
            versions[kind] = converted.data
    shares = {}
    for kind, data in versions.items():
        report = json.loads(opt(pipeline("gpu"), "--report=json", stdin=data).text)
        shares[kind] = report["totals"]["narrowed_share"]
    assert min(shares.values()) >= LEAST_NARROWED_SHARE, shares
    return f"{path.name}: at least {min(shares.values()):.1%} narrowed in {len(shares)} forms"


def checks_for(path):
    if path.parent.name == FOLDERS[0]:
        return [check_pipeline, check_values]
    is_model = any(model in path.name for model in MODELS)
    return [check_pipeline, check_narrowing] if is_model else [check_pipeline]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs="?", type=Path, default=CORPUS)
    parser.add_argument("--only", default="*", help="a glob pattern over the files' names")
    options = parser.parse_args()
    if not all((options.corpus / folder).is_dir() for folder in FOLDERS):
        parser.error(f"{options.corpus} is no corpus; name a directory with {', '.join(FOLDERS)}.")

    tally, failures = Counter(), 0
    for path in (path for path in modules(options.corpus) if path.match(options.only)):
        for check in checks_for(path):
            try:
                outcome = check(path)
            except Exception as error:
                print(f"{path.name}: {check.__name__}: {error!r:.400}", flush=True)
                outcome, failures = "FAILED", failures + 1
            if "by XLA" in outcome:
                print(f"{path.name}: {outcome} before the pipeline", flush=True)
            tally[check.__name__, outcome] += 1
    for (name, outcome), count in sorted(tally.items()):
        print(f"{name:16} {count:4}  {outcome}")
    return int(failures > 0 or not tally)


if __name__ == "__main__":
    sys.exit(main())
