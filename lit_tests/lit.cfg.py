"""lit's configuration. Run `lit lit_tests` from the environment that has bf16lower installed."""

import importlib
import os
import platform
import sys
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit executes this file with it defined.
here = Path(__file__).resolve().parent

config.name = "bf16lower"
config.suffixes = [".mlir", ".hlo", ".test"]
config.excludes = ["Inputs"]
# lit's own shell has `not`, `env` and `diff`, and fails a pipeline if any of its commands fails.
config.test_format = lit.formats.ShTest(execute_external=False)
config.test_source_root = str(here)
# A folder for each environment, so that several can run at once.
config.test_exec_root = str(here.parent / "build" / "lit" / Path(sys.prefix).name.lstrip("."))

# The environment need not be activated.
config.environment["PATH"] = os.pathsep.join(
    [sysconfig.get_path("scripts"), config.environment["PATH"]]
)
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.environment["JAX_PLATFORMS"] = "cpu"
config.substitutions += [(r"\bFileCheck\b", "filecheck"), ("%python", f'"{sys.executable}"')]
if platform.machine() == "x86_64":  # Only there has jaxlib a oneDNN.
    config.available_features.add("x86")
if sys.platform == "linux":  # Elsewhere, a fork of a process with native libraries is not safe.
    sys.path.append(str(here))
    importlib.import_module("forking").install(config.environment)
