"""Questions about the user's source."""

import ast
import functools
import linecache
import re

_ABOUT_RANK = re.compile(r"rank|is_\w*(main|master|leader|zero)|process_index", re.IGNORECASE)
_READS_RANK = re.compile(r"(int\()?[\w.]*(get_rank\(|environ|getenv)")


@functools.lru_cache(maxsize=64)
def statements(file: str) -> list[ast.stmt]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # edited since it was loaded
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def statement_lines(file: str, line: int) -> range:
    """The lines of the statement at `line`; of a compound statement, only its header's."""
    around = [statement for statement in statements(file) if line in _lines(statement)]
    if not around:
        return range(line, line + 1)
    innermost = min(around, key=lambda statement: len(_lines(statement)))
    body = getattr(innermost, "body", None)
    if body:
        return range(innermost.lineno, max(body[0].lineno, line + 1))
    return _lines(innermost)


@functools.lru_cache(maxsize=4096)
def depends_on_rank(file: str, line: int) -> bool:
    """Whether the line is in a branch of an `if` that tests the rank."""
    return any(
        isinstance(statement, ast.If)
        and line in _lines(statement)
        and _about_rank(statement.test, _rank_aliases(file))
        for statement in statements(file)
    )


def _about_rank(expression: ast.expr, aliases: set[str]) -> bool:
    if isinstance(expression, ast.BoolOp):
        return any(_about_rank(part, aliases) for part in expression.values)
    text = ast.unparse(expression)
    if text.endswith((" != -1", " == -1", " > -1", " >= 0", " in os.environ")):
        return False  # it only asks whether a launcher started the script
    return bool(_ABOUT_RANK.search(text)) or not aliases.isdisjoint(re.findall(r"[\w.]+", text))


@functools.lru_cache(maxsize=64)
def _rank_aliases(file: str) -> set[str]:
    """Names such as `r` in `r = dist.get_rank()`, and then `master` in `master = r == 0`."""
    aliases: set[str] = set()
    assignments = (node for node in statements(file) if isinstance(node, ast.Assign))
    for node in sorted(assignments, key=lambda node: node.lineno):
        targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for target, value in zip(targets, values, strict=False):
            direct = isinstance(value, ast.Compare) or _READS_RANK.match(ast.unparse(value))
            if direct and _about_rank(value, aliases):
                aliases.add(ast.unparse(target))
    return aliases
