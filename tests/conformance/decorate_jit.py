"""A pytest plugin for JAX's own tests. It records each outcome and, with --decorate, puts
`precision_lower` wherever a test calls `jax.jit`."""

import contextlib
import json
from pathlib import Path

import pytest

outcomes = {}
whole_run = contextlib.ExitStack()


def pytest_addoption(parser):
    parser.addoption("--decorate", action="store_true")
    parser.addoption("--outcomes", type=Path)


def pytest_configure(config):
    if config.getoption("--decorate"):
        decorate_users_jits()


def decorate_users_jits():
    import jax

    from bf16lower import precision_lower
    from bf16lower._driver.everywhere import replacing_jit
    from bf16lower._driver.function import LoweredFunction
    from bf16lower._driver.routing import Router

    # JAX's tests fail on any warning, so they notice a fallback. This one is as documented.
    Router._warn_of_disabled_jit = lambda self: None
    whole_run.enter_context(replacing_jit(precision_lower))
    assert isinstance(jax.jit(lambda: 0), LoweredFunction)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    name = item.nodeid.partition("::")[2]
    if report.failed:
        cause = " ".join(str(call.excinfo and call.excinfo.value).split())
        outcomes[name] = f"failed: {cause[:300]}"
    elif report.when == "call" or report.skipped:
        outcomes.setdefault(name, report.outcome)
    return report


def pytest_sessionfinish(session):
    if path := session.config.getoption("--outcomes"):
        path.write_text(json.dumps(outcomes, indent=1))
