"""Lower the same programs with the code of a commit and with the working tree's, and compare.

    python tests/replay/replay.py COMMIT [--only PATTERN]

The programs are the working tree's. Each side's modules and reports stay in `build/replay`.
"""

import argparse
import hashlib
import importlib.metadata
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("kernels", "passes", "python", "tools")
PROGRAMS = ("benchmarks", "examples", "tests/replay")


def git(*arguments):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


def start_lowering(code, output, only):
    """In a process that imports the library from `code`."""
    paths = [*(code / folder for folder in SOURCES), ROOT, ROOT / "examples"]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, Path(__file__).with_name("lower_all.py"), output, only]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | settings)


def programs_digest(only):
    """A commit's output is kept for as long as this stays the same."""
    digest = hashlib.sha256(f"{only} {importlib.metadata.version('jaxlib')}".encode())
    for path in sorted(path for folder in PROGRAMS for path in (ROOT / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def differing(before, after):
    """The names of the files that differ, or that one side lacks; and how many there are in all."""

    def read(path):
        return path.read_bytes() if path.exists() else None

    names = sorted({path.name for folder in (before, after) for path in folder.iterdir()})
    return [name for name in names if read(before / name) != read(after / name)], len(names)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("base", metavar="commit")
    parser.add_argument("--only", default="*", help="a glob pattern over the programs' names")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "replay")
    options = parser.parse_args(arguments)
    found = git(
        "rev-parse", "--short=12", "--verify", "--end-of-options", options.base + "^{commit}"
    )
    if found.returncode:
        parser.error(f"{options.base} is no commit of this repository; name one, such as HEAD.")
    commit, folder = found.stdout.decode().strip(), options.folder.resolve()
    before, after = folder / f"{commit}-{programs_digest(options.only)}", folder / "working-tree"
    unfinished, code = folder / "unfinished", folder / "code"
    for stale in (after, unfinished, code):
        shutil.rmtree(stale, ignore_errors=True)
    workers = [start_lowering(ROOT, after, options.only)]
    if not before.exists():
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit, *SOURCES).stdout)) as archive:
            archive.extractall(code, filter="data")
        workers.append(start_lowering(code, unfinished, options.only))
    if any([worker.wait() for worker in workers]):
        parser.exit(2, "The programs could not be lowered: see above.\n")
    if not before.exists():
        unfinished.rename(before)
    names, count = differing(before, after)
    print(*names, f"{len(names)} of {count} outputs differ from {commit}'s.", sep="\n")
    if names:
        print(f"To see how: diff {before / names[0]} {after / names[0]}")
    return int(bool(names))


if __name__ == "__main__":
    sys.exit(main())
