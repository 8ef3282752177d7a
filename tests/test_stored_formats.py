"""What one release stores, the next opens."""

import json
from pathlib import Path

from bf16lower import Policy

DATA = Path(__file__).with_name("data")


def test_a_policy_of_format_version_2_opens():
    assert Policy.load(DATA / "policy-v2.json") == Policy(matmul="all", memory=False)


def test_a_policy_is_saved_in_the_oldest_format_that_holds_it(tmp_path):
    for name in ("policy-v1.json", "policy-v2.json"):
        Policy.load(DATA / name).save(tmp_path / name)
        assert json.loads((tmp_path / name).read_text()) == json.loads((DATA / name).read_text())
