"""Reads from the source which statements decide whether a line is reached."""

import ast
import functools
import re
from collections.abc import Iterator

from nbdist.protocol.routes import Basis, Guard, GuardKind
from nbdist.protocol.user_code import frame_at
from nbdist.rank.introspect.syntax import around, depends_on_rank, statements, tests_rank

MOST_GUARDS = 24

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_JUMPS: dict[type, GuardKind] = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}
_EXIT = re.compile(r"(sys\.exit|exit|quit|os\._exit|raise SystemExit)\b")
_ONE_RANK = re.compile(r"rank_?(zero|0)_(only|first)|(main|master)_(process|only)|zero_first")
_STOPS_TRAINER = re.compile(r"\.should_(training_stop|epoch_stop|stop|save|evaluate) = (?!False)")
_COMMON = re.compile(
    r"(\w+\.)*((global|micro|num|max|n|total|current)_)?(step|epoch|iter|it|i|(batch_)?idx)s?"
    r"|(self\.)?(args|cfg|config|opt|hparams)\..*|.*(_every|_interval|_freq|_steps|\.training)"
    r"|[A-Z_\d]+|_|len|range|max_\w+"
)
_NAMES = re.compile(r"(?<![\w.])(?!(?:and|or|not|is|in|None|True|False)\b)[A-Za-z_][\w.]*")


@functools.lru_cache(maxsize=4096)
def guards_of(file: str, line: int) -> tuple[Guard, ...]:
    """Within the line's own function."""
    guards = [*_enclosing(file, line), *_jumps_past(file, line)]
    return tuple(sorted(guards, key=lambda guard: guard.where.line))[-MOST_GUARDS:]


@functools.lru_cache(maxsize=64)
def trainer_stops(file: str) -> tuple[Guard, ...]:
    """The conditions under which a callback tells Trainer or Lightning to stop, or to save."""
    assignments = (node for node in statements(file) if isinstance(node, ast.Assign))
    telling = [node for node in assignments if _STOPS_TRAINER.search(ast.unparse(node))]
    return tuple(
        _jump(file, node, "callback") or _guard(file, node, "callback") for node in telling
    )


@functools.lru_cache(maxsize=1024)
def guard_of_child(file: str, first_line: int, child: str) -> Guard | None:
    """The condition under which a `forward` calls `self.child`, or one of the modules in it."""
    function = next(
        (node for node in around(file, first_line + 1) if isinstance(node, _SCOPES)), None
    )
    nodes = list(ast.walk(function)) if function else []
    names = {f"self.{child}"}
    for loop in (node for node in nodes if isinstance(node, ast.For)):
        if names & set(_NAMES.findall(ast.unparse(loop.iter))):
            names |= set(_NAMES.findall(ast.unparse(loop.target)))
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func).partition("[")[0] in names:
            guards = [guard for guard in guards_of(file, call.lineno) if guard.kind != "loop"]
            if guards:
                return guards[-1]
    return None


@functools.lru_cache(maxsize=4096)
def _within_function(file: str, line: int) -> tuple[list[ast.stmt], ast.stmt | None]:
    """The statements around the line, the innermost first, and their function."""
    holding = around(file, line)
    for count, statement in enumerate(holding):
        if isinstance(statement, _SCOPES):
            return holding[:count], statement
    return holding, None


def _holds(block: list[ast.stmt], line: int) -> bool:
    return bool(block) and block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _enclosing(file: str, line: int) -> Iterator[Guard]:
    holding, function = _within_function(file, line)
    for node in holding:
        if isinstance(node, ast.If) and _holds(node.body, line):
            yield _branch(file, node, "if", holding[0], node.orelse)
        elif isinstance(node, ast.If) and _holds(node.orelse, line):
            yield _branch(file, node, "else", holding[0], node.body)
        elif isinstance(node, _LOOPS) and _holds(node.body, line):
            yield _guard(file, node, "loop", _loop_basis(file, node))
        elif isinstance(node, ast.With) and _is_for_one_rank(node.items[0].context_expr):
            yield _guard(file, node, "if", "rank")
    if holding and not hasattr(holding[0], "body"):
        for choice in ast.walk(holding[0]):
            if isinstance(choice, ast.IfExp):
                mirrored = all(isinstance(arm, ast.Call) for arm in (choice.body, choice.orelse))
                yield _guard(
                    file, choice, "if", "common" if mirrored else _basis(file, choice.test)
                )
    for decorator in getattr(function, "decorator_list", ()):
        if _is_for_one_rank(decorator):
            yield _guard(file, decorator, "if", "rank")


def _is_for_one_rank(wrapper: ast.expr) -> bool:
    """Such as `@rank_zero_only`, or `with accelerator.main_process_first()`."""
    return bool(_ONE_RANK.search(ast.unparse(wrapper).partition("(")[0]))


def _branch(
    file: str, node: ast.If, kind: GuardKind, statement: ast.stmt, other: list[ast.stmt]
) -> Guard:
    """If both branches make the call, it hardly matters which one a rank takes."""
    own = _callees([statement]) - {"print"}
    if statement is not node and own and own <= _callees(other):
        return _guard(file, node, kind, "common")
    return _guard(file, node, kind, _basis(file, node.test))


def _callees(block: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in block for node in ast.walk(statement))
    return {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}


def _jumps_past(file: str, line: int) -> Iterator[Guard]:
    holding, function = _within_function(file, line)
    for node, kind in _jumps_in(file):
        if function and not _holds([function], node.lineno):
            continue
        outer, scope = _within_function(file, node.lineno)
        loops = [loop for loop in outer if isinstance(loop, _LOOPS)]
        if scope is not function or node in holding:
            continue
        if kind == "continue":
            skips = loops[0] in holding and node.lineno < line
        elif kind == "break":
            skips = loops[0] in holding
        else:
            skips = node.lineno < line or any(loop in holding for loop in loops)
        if skips and not _leads_to(outer, node, line) and (guard := _jump(file, node, kind)):
            yield guard


def _leads_to(around_jump: list[ast.stmt], jump: ast.stmt, line: int) -> bool:
    """Whether the line comes before the jump in the same branch of its `if`."""
    branch = next((node for node in around_jump if isinstance(node, ast.If)), None)
    blocks = [branch.body, branch.orelse] if branch else []
    return any(jump in block and _holds(block, line) for block in blocks)


@functools.lru_cache(maxsize=64)
def _jumps_in(file: str) -> list[tuple[ast.stmt, GuardKind]]:
    jumps = []
    for node in statements(file):
        if kind := _JUMPS.get(type(node)):
            jumps.append((node, kind))
        elif isinstance(node, ast.Expr | ast.Raise) and _EXIT.match(
            frame_at(file, node.lineno, "").code
        ):
            jumps.append((node, "exit"))
    return jumps


def _jump(file: str, node: ast.stmt, kind: GuardKind) -> Guard | None:
    """The `if` or the `except` that leads to it. None if it is always taken."""
    for outer in _within_function(file, node.lineno)[0]:
        if isinstance(outer, ast.If):
            on_rank = depends_on_rank(file, node.lineno)
            return _guard(file, outer, kind, "rank" if on_rank else _basis(file, outer.test))
        for handler in getattr(outer, "handlers", ()):
            if _holds(handler.body, node.lineno):
                return _guard(file, handler, kind)
        if isinstance(outer, _LOOPS):
            break
    return None


def _guard(
    file: str, node: ast.stmt | ast.expr | ast.ExceptHandler, kind: GuardKind, basis: Basis = "data"
) -> Guard:
    holding, function = _within_function(file, node.lineno)
    loop = next((s.lineno for s in holding if isinstance(s, _LOOPS) and s is not node), 0)
    return Guard(
        kind, frame_at(file, node.lineno, getattr(function, "name", "<module>")), basis, loop
    )


def _basis(file: str, test: ast.expr) -> Basis:
    if tests_rank(file, test):
        return "rank"
    if all(map(_COMMON.fullmatch, _NAMES.findall(ast.unparse(test)))):
        return "common"
    return "data"


def _loop_basis(file: str, loop: ast.For | ast.While) -> Basis:
    if isinstance(loop, ast.While):
        return _basis(file, loop.test)
    if re.match(r"(enumerate\()?self\.\w*(layer|block|expert|\bh\b)", ast.unparse(loop.iter)):
        return "common"
    return _basis(file, loop.iter)
