from html.parser import HTMLParser

import pytest

from nbdist.cli import main
from nbdist.errors import NbdistError
from nbdist.protocol import events as ev
from nbdist.protocol.records import Error, Frame
from nbdist.protocol.verdict import Verdict
from nbdist.views.report import write_report
from tests.unit.views import runs

MARKUP = '"><script>alert(1)</script></pre>\n```\n<img src=x onerror=alert(1)>'
ENVIRONMENT = {"WANDB_API_KEY": "0123456789abcdef", "NCCL_DEBUG": "INFO"}
both_kinds = pytest.mark.parametrize("name", ["report.html", "report.md"])


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def hostile_run():
    """Markup in every place where a run's own words can appear."""
    state = runs.started(command=MARKUP)
    state.title = MARKUP
    state.apply(ev.Notice(MARKUP), state.now)
    runs.sample(state, runs.GIB, [runs.gpu(0, 1, runs.GpuProcess(7, 1, MARKUP))])
    runs.complete(state, MARKUP, **{MARKUP: MARKUP})
    frame = Frame(MARKUP, 1, MARKUP, MARKUP, user=True)
    runs.send(state, ev.Output(MARKUP), ev.Paused("stage", frame))
    runs.send(state, ev.Failed(Error(MARKUP, MARKUP, (frame,)), MARKUP), to=[1])
    return state, Verdict(outcome="failed", summary=MARKUP, evidence=[MARKUP], fixes=[MARKUP])


@both_kinds
def test_a_report_has_every_part_and_no_secret_or_user_name(tmp_path, name):
    state = runs.occupied_gpu()
    runs.send(state, ev.Output("logged in with 0123456789abcdef\n"))
    stacks = 'File "/home/ada/project/data.py", line 88'
    report = write_report(tmp_path / name, state.verdict, state, stacks, ENVIRONMENT).read_text()
    for part in (
        state.verdict.summary,
        "waiting for rank 2 in all_reduce #7",
        "47.0 GiB of 48.0 GiB",
        "OutOfMemoryError: CUDA out of memory.",
        "/home/USER/project/data.py",
        "NCCL_DEBUG=INFO",
        "WANDB_API_KEY=***",
        "logged in with ***",
    ):
        assert part in report
    for private in ("hunter2", "0123456789abcdef", "/home/ada"):
        assert private not in report


@both_kinds
def test_a_verdict_alone_makes_a_report(tmp_path, name):
    verdict = Verdict(outcome="ok", summary="Nothing is wrong.")
    report = write_report(tmp_path / name, verdict).read_text()
    assert "Nothing is wrong." in report
    assert "Environment" not in report


def test_a_page_is_self_contained_and_text_stays_text(tmp_path):
    state, verdict = hostile_run()
    page = Page(write_report(tmp_path / "r.html", verdict, state, MARKUP, {"NCCL_X": MARKUP}))
    assert "script" not in page.tags
    assert [source[:18] for source in page.sources] == ["data:image/svg+xml"]
    assert MARKUP in page.text


def test_text_cannot_leave_a_markdown_fence(tmp_path):
    state, verdict = hostile_run()
    report = write_report(tmp_path / "r.md", verdict, state, MARKUP).read_text()
    fence = None
    for line in report.splitlines():
        if fence is None and line.startswith("```"):
            fence = line.removesuffix("text")
        elif fence is None:
            assert "<" not in line
        elif line.strip().startswith(fence):
            fence = None
    assert MARKUP in report


@pytest.mark.parametrize(
    ("name", "advice"),
    [("train.py", ".html or .md"), ("absent/r.md", "no folder"), ("folder.md", "Cannot write")],
)
def test_a_file_that_cannot_be_a_report_is_refused(tmp_path, name, advice):
    (tmp_path / "train.py").write_text("kept")
    (tmp_path / "folder.md").mkdir()
    with pytest.raises(NbdistError, match=advice):
        write_report(tmp_path / name, Verdict(outcome="ok", summary=""))
    assert (tmp_path / "train.py").read_text() == "kept"


def test_a_report_never_replaces_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    log = tmp_path / "log.md"
    log.write_text("step 1 loss 2.5\n")
    assert main(["explain", str(log), "--report=~/log.md"]) == 2
    assert log.read_text() == "step 1 loss 2.5\n"
