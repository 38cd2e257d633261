"""Turns another process's stack into frames and collectives, with the help of its source."""

import ast
import linecache
import os
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from nbdist.protocol.records import Collective, Frame, innermost_user_frame
from nbdist.protocol.routes import Place, Route
from nbdist.protocol.user_code import frame_at, is_plumbing, is_users
from nbdist.rank.introspect import guards, routes, syntax

Frames = tuple[Frame, ...]  # outermost first

LARGEST_SOURCE = 2 * 2**20  # bytes
DEEPEST_CALL = 4  # functions, through which the source is followed to a collective
UNNAMED = "collective"  # the `op` of a call that native code makes
NO_STAGE = "unknown"  # a call with no position would count as a cell's

_C10D = "/torch/distributed/distributed_c10d.py"
_WAITS_FOR_PEERS = re.compile(r"/torch/(distributed/(?!checkpoint/)|nn/parallel/|autograd/)")
_DISPATCHES = re.compile(r"/torch/(?!nn/modules/|utils/data/|serialization|_inductor/)")
_COMMUNICATES = re.compile(
    r"\b(?P<op>all_reduce|all_gather\w*|broadcast\w*|reduce_scatter\w*|all_to_all\w*|barrier"
    r"|(?<=dist\.)(?:reduce|gather|scatter|send|recv))\("
    r"|\.(?P<callee>backward|generate|gather_for_metrics|wait_for_everyone|save_state)\("
    r"|(?<![\w.])(?:self\.)?(?:ddp_?)?(?P<forward>model|net|ddp)\("
)
_SHARDS = re.compile(r"fsdp|fully_shard|deepspeed", re.IGNORECASE)
_SAVES = re.compile(r"(state_dict|save_model|save_checkpoint)\(")
# What a trainer is at, where the user's frames are the same on all ranks.
_TRAINER_PART = re.compile(r"_?(evaluat|predict|validat|save)\w*")
_IN_POLLING = re.compile(r"sleep|time|print|log|exists|\bis_?(file|dir|set|alive)|poll|ready|done")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


class Sources:
    """A file that was changed after `read_at` may no longer be the code that ran."""

    def __init__(self, read_at: float) -> None:
        self.routes: dict[int, Route] = {}
        self._read_at = read_at
        self._usable: dict[str, bool] = {}
        _forget_sources()

    def frames(self, entries: Iterable[tuple[str, int, str]]) -> Frames:
        return tuple(self._frame(*entry) for entry in entries if not is_plumbing(entry[0]))

    def _frame(self, file: str, line: int, function: str) -> Frame:
        if self._is_usable(file):
            return frame_at(file, line, function)
        return Frame(file, line, function, user=is_users(file))

    def _is_usable(self, file: str) -> bool:
        """A dump may name any file, so only Python source is read."""
        if file not in self._usable:
            self._usable[file] = file.endswith(".py") and os.path.isfile(file)  # noqa: PTH113
            if self._usable[file]:
                status = Path(file).stat()
                small = status.st_size <= LARGEST_SOURCE
                self._usable[file] = small and status.st_mtime <= self._read_at
        return self._usable[file]

    def was_edited(self, frames: Frames) -> bool:
        files = {frame.file for frame in frames if frame.user and frame.file.endswith(".py")}
        return any(not self._is_usable(file) and Path(file).exists() for file in files)

    def call(self, frames: Frames, op: str, origin: str | None = None) -> Collective:
        """The call that is made from this stack. Its group and number are not known."""
        path = routes.path_through(frames)
        key = routes.key_of(path) if path else 0
        if key not in self.routes:
            self.routes[key] = tuple(self._place(*entry) for entry in reversed(path))
        on_the_way = (guard for place in self.routes[key] for guard in place.guards)
        parts = (f.function for f in frames if not f.user and _TRAINER_PART.fullmatch(f.function))
        return Collective(
            group="",
            seq=0,
            op=op,
            origin=_origin(frames) if origin is None else origin,
            where=innermost_user_frame(frames),
            guarded=any(g.kind in ("if", "else") and g.basis == "rank" for g in on_the_way),
            position=NO_STAGE,
            subject=next(parts, ""),
            route=key,
        )

    def _place(self, file: str, line: int, function: str, callee: str) -> Place:
        if not self._is_usable(file):
            return Place(self._frame(file, line, function), callee)
        place = routes.place_at(file, line, function, callee)
        if place.where.code.startswith(("if ", "elif ")):
            return place
        # A conditional expression in the line itself mostly chooses an argument.
        kept = tuple(g for g in place.guards if g.kind != "if" or g.where.line != line)
        return Place(place.where, callee, kept)

    def call_on(self, frames: Frames) -> Collective | None:
        """None if the stack does not end in a call that can wait for other ranks."""
        if not frames:
            return None
        public = (f.function for f in frames if f.file.endswith(_C10D) and f.function[0] != "_")
        in_torch = takewhile(lambda frame: _DISPATCHES.search(frame.file), reversed(frames))
        if op := next(public, None):
            return self.call(frames, op)
        if any(_WAITS_FOR_PEERS.search(frame.file) for frame in in_torch):
            return self.call(frames, UNNAMED)
        # Work.wait is native, whereas a wait for a thread has a frame.
        if ".wait(" in frames[-1].code:
            return self.call_before(frames)
        return None

    def call_before(self, frames: Frames) -> Collective:
        """The last collective before the stack's line, as far as the source shows it.

        The `if` around a line that only prints the loss is not where the ranks have parted.
        """
        for depth, frame in reversed(list(enumerate(frames))):
            if not frame.user or not self._is_usable(frame.file):
                continue
            for statement in _statements_before(frame):
                text = "" if hasattr(statement, "body") else ast.unparse(statement)
                if found := _COMMUNICATES.search(text):
                    line = self._frame(frame.file, statement.lineno, frame.function)
                    if line.line != frame.line or depth == len(frames) - 1:
                        return self._call_in_source((*frames[:depth], line), found)
                    return self.call(frames, UNNAMED)
        return self.call(frames, UNNAMED)

    def _call_in_source(self, frames: Frames, found: re.Match[str]) -> Collective:
        callee = found["op"] or found["callee"] or "_call_impl"
        frames = (*frames, Frame("<library>", 0, callee))
        if found["op"]:
            return self.call(frames, callee, origin="")
        return self.call(frames, UNNAMED, origin="backward" if callee == "backward" else "library")

    def one_sided_before(self, frames: Frames) -> Frame | None:
        """The last `if` on the rank before the stack's line in which only one side communicates.

        Its call may have paired with a later one of the other ranks, so that the hang comes later.
        """
        for frame in (f for f in reversed(frames) if f.user and self._is_usable(f.file)):
            for statement in _statements_before(frame):
                for node in ast.walk(statement):
                    if isinstance(node, ast.If) and syntax.tests_rank(frame.file, node.test):
                        sides = {_communicates(frame.file, b) for b in (node.body, node.orelse)}
                        if len(sides) > 1:
                            return self._frame(frame.file, node.lineno, frame.function)
        return None

    def polls(self, frame: Frame) -> bool:
        """Whether the line is in a `while` loop that waits for something, and does no more."""
        if not self._is_usable(frame.file):
            return False
        around = syntax.around(frame.file, frame.line)
        loop = next((s for s in around if isinstance(s, (ast.For, ast.While, *_SCOPES))), None)
        if not isinstance(loop, ast.While):
            return False
        nodes = (node for statement in loop.body for node in ast.walk(statement))
        calls = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
        return not frame.user or all(map(_IN_POLLING.search, calls))


def _communicates(file: str, block: list[ast.stmt]) -> bool:
    """By itself, or in the functions of the same file that it leads to."""
    functions = [node for node in syntax.statements(file) if isinstance(node, _SCOPES)]
    is_sharded = _SHARDS.search("".join(linecache.getlines(file)))
    for depth in range(DEEPEST_CALL + 1):
        text = "\n".join(map(ast.unparse, block))
        if "new_group(" in text or (is_sharded and _SAVES.search(text)):
            return True
        for found in _COMMUNICATES.finditer(text):
            # Sends and recvs depend on the rank by right, and a helper's model may be a bare one.
            if found["op"] not in ("send", "recv") and (found["op"] or depth <= 1):
                return True
        block = [node for node in functions if re.search(rf"\b{node.name}\(", text)]
    return False


def _origin(frames: Frames) -> str:
    libraries = (routes.library_of(frame.file) for frame in reversed(frames))
    return next((library for library in libraries if library is not None), "")


def _statements_before(frame: Frame) -> Iterator[ast.stmt]:
    """Those that its function has surely run, the latest first, and its own."""
    inner = None
    for outer in syntax.around(frame.file, frame.line):
        if inner is None and not hasattr(outer, "body"):
            yield outer
        yield from _earlier_in(outer, inner)
        if isinstance(outer, _SCOPES):
            return
        inner = outer
    top_level = [node for node in syntax.statements(frame.file) if node.col_offset == 0]
    yield from _surely_run(node for node in top_level if node.lineno < frame.line)


def _earlier_in(outer: ast.stmt, inner: ast.stmt | None) -> Iterator[ast.stmt]:
    for name in ("body", "orelse", "finalbody"):
        block = getattr(outer, name, [])
        if inner in block:
            yield from _surely_run(block[: block.index(inner)])
            if isinstance(outer, ast.For | ast.While):  # in the iteration before
                yield from _surely_run(block[block.index(inner) + 1 :])


def _surely_run(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in reversed(list(block)):
        if isinstance(statement, ast.With):
            yield from _surely_run(statement.body)
        elif not isinstance(statement, (*_SCOPES, ast.ClassDef)):
            yield statement


def _forget_sources() -> None:
    """A rank reads its source once, but a kernel may look again after an edit."""
    linecache.checkcache()
    for module in (syntax, guards):
        for member in vars(module).values():
            if hasattr(member, "cache_clear"):
                member.cache_clear()
