"""A pytest plugin for JAX's own tests. It records each outcome and, with --decorate, puts
`precision_lower` wherever a test calls `jax.jit`."""

import json
from pathlib import Path

import pytest

outcomes = {}


def pytest_addoption(parser):
    parser.addoption("--decorate", action="store_true")
    parser.addoption("--outcomes", type=Path)


def pytest_configure(config):
    if config.getoption("--decorate"):
        decorate_users_jits()


def decorate_users_jits():
    import contextlib
    import warnings

    from bf16lower import precision_lower
    from bf16lower._driver.everywhere import replacing_jit
    from bf16lower._driver.function import LoweredFunction

    # JAX's tests fail on any warning, and this one is the decorator's documented behaviour.
    LoweredFunction._warn_of_disabled_jit = lambda self: None
    warnings.filterwarnings("error", "bf16lower cannot lower")
    decorate_users_jits.scope = contextlib.ExitStack()
    decorate_users_jits.scope.enter_context(replacing_jit(precision_lower))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    name = item.nodeid.partition("::")[2]
    if report.failed:
        outcomes[name] = (
            f"failed: {' '.join(str(call.excinfo and call.excinfo.value).split())[:300]}"
        )
    elif report.when == "call" or report.skipped:
        outcomes.setdefault(name, report.outcome)
    return report


def pytest_sessionfinish(session):
    if path := session.config.getoption("--outcomes"):
        path.write_text(json.dumps(outcomes, indent=1))
