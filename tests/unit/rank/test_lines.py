"""Line breakpoints and line steps, in this process: they need no ranks and no torch."""

import gc
import importlib
import sys
import weakref

import pytest

from nbdist.errors import NbdistError
from nbdist.machine.source_lines import find_file, locate
from nbdist.rank.breaks.lines import LineWatch
from nbdist.rank.introspect.paused_frame import copy_of_locals
from tests.support import marked_line, write_script

SOURCE = '''
    """A docstring."""
    import contextlib, sys
    traces = []

    def helper(x):
        """Another."""
        traces.append(sys.gettrace())  # <- helper
        return x + 1  # <- returns

    def numbers():
        for n in range(3):
            yield n  # <- yields

    class Base:
        def size(self):
            return 1

    class Model(Base):
        def size(self):
            self.__hidden = 2
            return super().size() + self.__hidden  # <- method

    def main(pause):
        total, source = 0, numbers()  # <- first
        pause()  # <- pause
        for i in range(3):  # <- for
            total += (  # <- long
                helper(next(source))  # <- inner
                + sum([k for k in range(2)])
            )
            # <- comment
            with contextlib.nullcontext():  # <- with
                if i == 1:  # <- if
                    continue
                else:  # <- else
                    pause()
        while total > 7:  # <- while
            total -= 1
        def late():
            return total  # <- late
        try:
            raise ValueError
        except ValueError:
            total += Model().size()  # <- handler
        return late()
'''
HITS = {
    "helper": 3,
    "yields": 3,
    "method": 1,
    "for": 4,
    "long": 3,
    "with": 3,
    "while": 3,
    "late": 1,
    "handler": 1,
}


class Watched:
    def __init__(self, folder):
        self.script = write_script(folder, SOURCE, f"script_{folder.name}.py")
        self.file, self.hits, self.told = str(self.script.resolve()), [], []
        self.on_step = None
        self.lines = LineWatch(
            lambda frame, file, line: self.hits.append(line),
            lambda frame, line: self.on_step(frame, line),
            self.told.append,
        )

    def line(self, mark):
        return marked_line(self.script, f"# <- {mark}")

    def watch(self, *marks):
        self.lines.watch({self.file: frozenset(map(self.line, marks))} if marks else {})
        self.lines.follow(sys._getframe(1))

    def load(self):
        return importlib.import_module(self.script.stem)

    def counts(self):
        return {mark: self.hits.count(self.line(mark)) for mark in HITS}


@pytest.fixture
def watched(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    watched = Watched(tmp_path)
    yield watched
    watched.lines.end_step()
    watched.watch()
    if monitoring := getattr(sys, "monitoring", None):
        for tool in (t for t in range(6) if monitoring.get_tool(t) == "nbdist"):
            monitoring.free_tool_id(tool)


@pytest.mark.parametrize("when", ["before the import", "before the call", "in the call"])
def test_each_statement_is_reported_once_whenever_its_breakpoint_is_set(watched, when):
    if when == "before the import":
        watched.watch(*HITS)
    module = watched.load()
    if when == "before the call":
        watched.watch(*HITS)

    def pause():
        if when == "in the call" and not watched.hits:
            watched.watch(*HITS)

    assert module.main(pause) == 10
    assert watched.counts() == HITS
    assert not watched.told
    if when != "in the call":
        assert module.traces == [None] * 3


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 has to trace a running frame")
@pytest.mark.parametrize("set_from", ["pause()", "any(map(pause, [0]))"])
def test_code_that_is_already_running_slows_nothing_that_it_calls(watched, set_from):
    source = f"""
        import contextlib, sys
        traces = []
        def helper(i):
            traces.append(sys.gettrace())
            if i == 1:
                raise KeyError(i)
            return [i]
        total = []
        with contextlib.nullcontext():
            for i in range(4):
                try:
                    if i == 0:
                        {set_from}
                    total += helper(i)  # <- top
                except KeyError:
                    total.append("caught")  # <- caught
    """
    write_script(watched.script.parent, source, watched.script.name)
    names = {"pause": lambda *_: watched.watch("top", "caught")}
    exec(compile(watched.script.read_text(), watched.file, "exec"), names)
    assert (names["total"], names["traces"]) == ([0, "caught", 2, 3], [None] * 4)
    assert watched.hits == list(map(watched.line, ["top", "top", "caught", "top", "top"]))


def test_a_function_gets_its_own_code_back(watched):
    module = watched.load()
    before = module.helper.__code__, module.main.__code__
    watched.watch("helper")
    assert module.main.__code__ is before[1]
    assert module.helper.__doc__ == "Another."
    watched.watch()
    assert module.helper.__code__ is before[0]
    module.main(lambda: None)
    assert not watched.hits


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.monitoring needs no source")
def test_an_edit_does_not_slip_into_the_running_script(watched):
    module = watched.load()
    watched.script.write_text(watched.script.read_text().replace("x + 1", "x - 1"))
    watched.watch("helper")
    assert module.helper(1) == 2
    assert "has changed since it was loaded" in watched.told[0]


@pytest.mark.parametrize("with_breakpoints", [False, True])
def test_steps_go_by_statements(watched, with_breakpoints):
    modes = ["over", "over", "into", "over", "out", "over", "over", "over"]
    stops = []

    def step(frame, line):
        stops.append(line)
        watched.lines.end_step()
        if modes:
            watched.lines.begin_step(modes.pop(0), frame)
        watched.lines.follow(frame)

    watched.on_step = step
    if with_breakpoints:
        watched.watch("long", "yields")
    watched.load().main(lambda: stops or step(sys._getframe(1), watched.line("pause")))
    line = watched.line
    assert stops == [
        *map(line, ["pause", "for", "long"]),
        line("yields") - 1,
        *map(line, ["yields", "helper", "returns", "with", "if"]),
    ]
    assert watched.hits.count(line("long")) == 2 * with_breakpoints


def test_looking_at_a_frame_keeps_nothing_alive():
    class Batch:
        pass

    def train():
        batch = Batch()
        reference = weakref.ref(batch)
        assert copy_of_locals(sys._getframe())["batch"] is batch
        del batch
        gc.collect()
        return reference()

    assert train() is None


def test_lines_are_moved_to_their_statement_or_refused(watched):
    file, line = watched.file, watched.line
    assert locate(file, line("inner")).line == line("long")
    assert locate(file, line("helper") - 2).line == line("helper")
    for number, nearest in (
        (line("comment"), line("with")),
        (line("else"), line("else") + 1),
        (line("helper") - 1, line("helper")),
    ):
        with pytest.raises(NbdistError, match=f"has no code to stop at; try .*:{nearest}"):
            locate(file, number)
    with pytest.raises(NbdistError, match="has no line 900"):
        locate(file, 900)
    with pytest.raises(NbdistError, match=r"no file nowhere\.py"):
        find_file("nowhere.py", [str(watched.script.parent)])
    with pytest.raises(NbdistError, match="give more of its path"):
        find_file("utils.py", [], ["/a/utils.py", "/b/utils.py"])
