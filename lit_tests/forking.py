"""Run `bf16-opt` and `filecheck` in forks of lit's own process, which has imported them once.

A new interpreter would take longer to import JAX than a case takes to run.
"""

import importlib
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import traceback
import types

import lit.TestRunner

PROGRAMS = {"bf16-opt": "bf16lower_tools.main", "filecheck": "filecheck.main"}


def install(environment):
    os.environ.update(environment)  # JAX reads its own variables as it is imported.
    for name in ("bf16lower_passes", "bf16lower_kernels", "bf16lower_tools", "filecheck"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith(("__main__", ".trial")):
                importlib.import_module(module.name)
    lit.TestRunner.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _start})


def _start(words, **options):
    module = PROGRAMS.get(os.path.basename(words[0]))
    # The cases about the tool itself get the real command.
    if module and os.path.basename(options["cwd"]) != "tool":
        options["preexec_fn"] = lambda: os._exit(_run(module, words, options["env"]))
    return subprocess.Popen(words, **options)


def _run(module, words, environment):
    """In the child, which has its directory and its streams by now, and never gets to `exec`."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # As lit's worker, it could start no child.
    sys.argv = list(words)
    sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w")  # noqa: SIM115
    try:
        status = sys.modules[module].main()
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    return status if isinstance(status, int) else int(status is not None)
