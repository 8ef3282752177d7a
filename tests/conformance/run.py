"""Run JAX's own tests under `jax.jit` and under the decorator, and compare the outcomes.

It fails if a file has under 98% of its passing tests still passing, or if a test that differs is
not in may_differ.toml.
"""

import argparse
import fnmatch
import hashlib
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
FILES = ("checkify", "mutable_array", "custom_api", "api", "pjit", "shard_map", "lax_numpy")
LEAST_SHARE = 0.98


def outcomes(test_file, is_decorated):
    """By test name. Those under jax.jit depend only on the file and the version, so are kept."""
    digest = hashlib.sha256(test_file.read_bytes()).hexdigest()[:8]
    folder = HERE.parent.parent / "build" / "conformance" / version("jax")
    path = folder / f"{test_file.stem}-{digest}-{'lowered' if is_decorated else 'jit'}.json"
    if is_decorated or not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", test_file.name, f"--outcomes={path}", "-q"]
        command += ["-p", "decorate_jit", "-p", "no:cacheprovider", "--tb=short"]
        command += ["--noconftest", "-c", os.devnull, "--rootdir=."] + ["--decorate"] * is_decorated
        search = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"PYTHONPATH": search, "JAX_PLATFORMS": "cpu"}
        environment["JAX_NUM_GENERATED_CASES"] = "1"
        with path.with_suffix(".log").open("w") as log:
            subprocess.run(command, cwd=test_file.parent, env=environment, stdout=log, stderr=log)
    found = json.loads(path.read_text()) if path.exists() else {}
    if "passed" not in found.values():
        path.unlink(missing_ok=True)
        sys.exit(f"No test of {test_file} passed; see {path.with_suffix('.log')}.")
    return found


def judge(test_file, excused):
    passing = [name for name, outcome in outcomes(test_file, False).items() if outcome == "passed"]
    lowered = outcomes(test_file, True)
    differing = [name for name in passing if lowered.get(name) != "passed"]
    share = 1 - len(differing) / len(passing)
    print(f"{test_file.name}: {len(passing) - len(differing)} of {len(passing)} ({share:.1%})")
    unlisted = [name for name in differing if not any(fnmatch.fnmatch(name, p) for p in excused)]
    for name in unlisted:
        print(f"  not listed: {name}: {lowered.get(name, 'did not run')}")
    sys.stdout.flush()
    return share >= LEAST_SHARE and not unlisted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", type=Path, help="the tests folder of JAX's repository")
    parser.add_argument("files", nargs="*", default=FILES, help="such as api, for api_test.py")
    arguments = parser.parse_args()
    files = [arguments.tests.resolve() / f"{name}_test.py" for name in arguments.files]
    for file in files:
        if not file.is_file():
            sys.exit(f"There is no {file}; set JAX_TESTS to the tests folder of JAX's repository.")
    reasons = tomllib.loads((HERE / "may_differ.toml").read_text("utf-8"))
    excused = [name for group in reasons["differs"] for name in group["tests"]]
    sys.exit(sum(not judge(file, excused) for file in files) > 0)


if __name__ == "__main__":
    main()
