import dataclasses
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from bf16lower_passes.decisions import Decision, Source
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report

STORED = Path(__file__).parent / "data" / "report-v1.json"


def matmul(action, flops, line=1, file="model.py", reason="it pays", **fields):
    source = Source(file, line)
    return Decision(
        "bf16-autocast", action, "dot_general", reason, flops=flops, source=source, **fields
    )


def state(path):
    return Decision("bf16-stochastic-round", "rounded", "add", "it takes a small step", path=path)


def warning(reason):
    return Decision("bf16-stochastic-round", "warning", "", reason, "write it as a Python float")


def report_of(*decisions):
    return Report("step", Policy(matmul="all"), "gpu", decisions)


def small_report():
    wire = {"stage": "bf16-collectives", "op": "all_reduce"}
    return report_of(
        *(matmul("narrowed", 200, 7, scope=f"layer_{n}/mlp", id=f"matmul#{n}") for n in range(3)),
        matmul("already-narrow", 150, 8),
        matmul("kept", 250, 9, reason="it asks for HIGHEST", remedy="drop precision="),
        Decision("bf16-upcast-softmax-xent", "widened", "exponential", "it is a softmax"),
        Decision(**wire, action="compressed", reason="a sum", bytes_before=4096, bytes_after=2048),
        Decision(**wire, action="kept", reason="it is small", bytes_before=8, bytes_after=8),
        state("params['w']"),
        Decision("bf16-stochastic-round", "rounded", "convert", "the policy rounds every cast"),
        warning("a decay rate was rounded to 1"),
    )


def word(number):
    return "".join("abcdefghij"[int(digit)] for digit in str(number))


def huge_report():
    return report_of(
        *(
            matmul("narrowed", 1000 + line, line, scope=f"layer_{layer}/{word(line)}")
            for layer in range(20)
            for line in range(1, 100)
        ),
        *(matmul("kept", n, 200 + n, reason=word(n) * 300, remedy="ask " * 99) for n in range(50)),
        *(state(f"{word(n)}['{word(n) * 90}']") for n in range(300)),
        *(warning(word(n) + " is wrong" * 50) for n in range(30)),
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_totals():
    report = small_report()
    assert report.narrowed_share == 0.75
    assert report.state == ("params['w']",)
    assert report.regions_widened == 1
    assert (report.wire_bytes_before, report.wire_bytes_after) == (4104, 2056)


def test_text_opens_with_the_headline_and_explains_declines():
    text = str(small_report())
    assert text == repr(small_report())
    head = text.splitlines()[:5]
    assert "Policy(matmul='all')" in head[0]
    for line, figure in zip(head[1:], ["75.0%", "1 array", "1", "2.0 KiB"], strict=True):
        assert figure in line
    assert text.index("rounded to 1") < text.index("params['w']") < text.index("model.py:7")
    assert "it asks for HIGHEST\n      -> drop precision=" in text
    assert "Left out" not in text
    assert "unchanged" not in text


@pytest.mark.parametrize(
    ("layers", "folded"),
    [(range(12), "{0..11}"), ([3, 7], "{3,7}"), (range(0, 12, 2), "{0,2,...,10}"), ([5], "5")],
)
def test_layer_numbers_fold(layers, folded):
    report = report_of(*(matmul("narrowed", 1, scope=f"gpt2/layer_{n}/mlp") for n in layers))
    assert f"model.py:1  gpt2/layer_{folded}/mlp\n" in str(report)
    assert str(report).count("dot_general") == 1


def test_type_names_do_not_fold():
    text = str(report_of(*(matmul("kept", 1, reason=f"it is {t}") for t in ("f32", "f64"))))
    assert "it is f32" in text
    assert "it is f64" in text


def test_state_is_outlined_as_deep_as_fits():
    roots = ["params", "opt[0].mu", "opt[0].nu"]
    paths = [f"{root}['layers'][{n}]['{w}']" for root in roots for n in range(4) for w in "qkvo"]
    text = str(report_of(*map(state, paths)))
    for root in roots:
        assert f"  {root}['layers'][{{0..3}}][...]  (16 arrays)" in text


def test_any_report_fits_one_screen_and_says_what_it_left_out():
    report = huge_report()
    lines = str(report).splitlines()
    assert 30 <= len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert "to_text(full=True)" in lines[-1]
    assert "warnings" in lines[-1]
    assert "model.py:99 " in str(report), "the heaviest line is among those shown"
    assert "model.py:249" in str(report), "and so is the heaviest decline"


def test_full_text_leaves_nothing_out():
    text = huge_report().to_text(full=True)
    assert all(f"model.py:{line}" in text for line in [*range(1, 100), *range(200, 250)])
    assert "Left out" not in text
    assert "ids: matmul#0, matmul#1, matmul#2" in small_report().to_text(full=True)


@pytest.mark.parametrize(
    ("decisions", "why"),
    [
        ((), "found no f32 matmul"),
        ((matmul("already-narrow", 8),), "already narrow"),
        ((matmul("kept", 1, reason="tiny"), matmul("kept", 90, reason="slow here")), "slow here"),
    ],
)
def test_an_unchanged_program_says_so_and_why(decisions, why):
    report = report_of(*decisions)
    for text in (str(report), Page(report.to_html()).text):
        assert why in text.split("runs unchanged: ")[1].splitlines()[0]


def test_nearly_all_does_not_read_as_all():
    assert "99.9%" in str(report_of(matmul("narrowed", 10**9), matmul("kept", 1))).splitlines()[1]


def test_estimates_are_marked():
    assert "only at run time" in str(report_of(matmul("narrowed", 8, estimated=True)))


def test_control_characters_do_not_reach_the_terminal():
    assert "a\\x1b[2J\\nb" in str(report_of(matmul("narrowed", 1, scope="a\x1b[2J\nb")))


@pytest.mark.parametrize("policy", [None, Policy(keep=("head*",))])
def test_json_round_trips(policy):
    report = dataclasses.replace(small_report(), policy=policy)
    assert Report.from_json(report.to_json()) == report


def test_json_keeps_the_layer():
    report = report_of(matmul("kept", 1, weight="m.w", library_source=Source("zoo.py", 3)))
    assert Report.from_json(report.to_json()) == report


def test_version_1_is_still_read_and_written():
    assert Report.from_json(STORED.read_text()) == small_report()
    written = json.loads(small_report().to_json())
    del written["check"]
    for decision in written["decisions"]:
        for added_since in ("code", "weight", "library_source"):  # As a version allows.
            del decision[added_since]
    assert written == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a report"),
        ({"version": 2}, "version 2.*upgrade"),
        ({"version": None}, "no version number; pass the text"),
        ({"decisions": [3]}, "damaged"),
        ({"decisions": [{"stage": "x"}]}, "damaged"),
        ({"decisions": [dataclasses.asdict(matmul("melted", 1))]}, "melted"),
        ({"decisions": [dataclasses.asdict(matmul("kept", 1, line="<b>"))]}, "line cannot be"),
        ({"policy": {"matmul": "some"}}, "matmul cannot be"),
    ],
)
def test_bad_json_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(json.dumps(json.loads(STORED.read_text()) | change))


def test_text_that_is_not_json_is_refused():
    with pytest.raises(ValueError, match="not JSON"):
        Report.from_json("report.json")


def test_html_shows_decisions_beside_their_source_line(tmp_path):
    file = tmp_path / "model.py"
    file.write_text("far = 0\n\n\nnear = 1\ny = x @ w if a < b else x\n")
    html = report_of(matmul("kept", 1, 5, str(file), "too short", remedy="pad it")).to_html()
    (row,) = (Page(line).text for line in html.splitlines() if "row decided" in line)
    assert all(part in row for part in ("y = x @ w if a < b else x", "too short", "pad it"))
    assert "near = 1" in html
    assert "far = 0" not in html


def test_html_keeps_user_text_as_text_and_loads_nothing(tmp_path):
    hostile = '"><script src=x>'
    file = tmp_path / f"{hostile}.py"
    file.write_text(hostile)
    texts = dict.fromkeys(["op", "reason", "remedy", "id", "scope", "path", "weight"], hostile)
    decisions = tuple(
        Decision("bf16-autocast", action, source=source, **texts)
        for action in ("narrowed", "kept", "warning", "rounded")
        for source in (None, Source(str(file), 1))
    )
    report = Report(hostile, Policy(keep=(hostile,)), hostile, decisions)
    for html in (report.to_html(), report._repr_html_()):
        page = Page(html)
        assert "<script" not in html
        assert hostile in page.text
        assert not page.tags & {"script", "link", "img", "iframe"}
        assert not page.attributes & {"src", "href"}
        assert "url(" not in html


def test_save_picks_the_form_by_extension(tmp_path):
    report = small_report()
    forms = {"a.html": report.to_html(), "a.json": report.to_json(), "a.txt": report.to_text(True)}
    for name, text in forms.items():
        report.save(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8") == text + "\n"
    with pytest.raises(ValueError, match=r"\.html, \.json or \.txt"):
        report.save(tmp_path / "a.pdf")
    assert sorted(path.name for path in tmp_path.iterdir()) == list(forms)
