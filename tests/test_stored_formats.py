"""What one release stores, the next opens."""

import json
from pathlib import Path

import pytest

from bf16lower import Policy

DATA = Path(__file__).with_name("data")


def test_a_policy_of_format_version_2_opens():
    assert Policy.load(DATA / "policy-v2.json") == Policy(
        matmul="all",
        memory=False,
        narrow=("head",),
        check="repair",
        tolerance=0.1,
        check_every=100,
        attention="tiled",
    )


def test_a_policy_of_format_version_3_opens():
    assert Policy.load(DATA / "policy-v3.json") == Policy(keep=("stem",), convolution="onednn")


def test_a_policy_of_format_version_4_opens():
    assert Policy.load(DATA / "policy-v4.json") == Policy(keep=("stem",), native_kernels=False)


def test_a_policy_is_saved_in_the_oldest_format_that_holds_it(tmp_path):
    for name in ("policy-v1.json", "policy-v2.json", "policy-v3.json", "policy-v4.json"):
        Policy.load(DATA / name).save(tmp_path / name)
        saved, released = (json.loads((folder / name).read_text()) for folder in (tmp_path, DATA))
        assert {"check": Policy().check} | saved == {"check": Policy().check} | released


def test_an_error_in_saving_names_the_users_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"policy\.json"):
        Policy().save(tmp_path / "file" / "policy.json")
