"""Finds the line at which the source takes a part of a loader's data according to the rank."""

import ast
import functools
import re

from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import frame_at
from nbdist.rank.introspect.syntax import around, mentions_rank, statements

_TAKES_A_PART = re.compile(r"shard|split_dataset_by_node|islice|a?range|narrow")
_MAKES_PARTS = re.compile(r"(chunk|split)\(")


@functools.lru_cache(maxsize=64)
def rank_slice(places: tuple[tuple[str, int], ...]) -> Frame | None:
    """In the statements at these lines, or in those that define what they use."""
    callers = {statement for place in places for statement in around(*place)}
    for file, line in places:
        for statement in _sources(file, line, callers):
            for node in ast.walk(statement):
                if isinstance(node, ast.expr) and _slices_by_rank(file, node):
                    return frame_at(file, node.lineno, "")
    return None


def _sources(file: str, line: int, callers: set[ast.stmt]) -> list[ast.stmt]:
    """A function such as `main` makes the loader, and much else that has no bearing on it."""
    found = around(file, line)[:1]
    if found and isinstance(found[0], ast.For):
        found = [ast.copy_location(ast.Expr(found[0].iter), found[0])]
    known: set[str] = set()
    for statement in found:  # it grows
        for name in sorted(_names(statement) - known):
            known.add(name)
            found += [s for s in _definitions(file).get(name, ()) if s not in callers]
    return found


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


@functools.lru_cache(maxsize=16)
def _definitions(file: str) -> dict[str, list[ast.stmt]]:
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in statements(file):
        names = set()
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = {statement.name}
        elif isinstance(statement, ast.Assign):
            names = _names(statement.targets[0]) - {"self"}
        for name in names:
            definitions.setdefault(name, []).append(statement)
    return definitions


def _slices_by_rank(file: str, node: ast.expr) -> bool:
    match node:
        case ast.Subscript(slice=ast.Slice() as bounds):
            return _uses_rank(file, bounds)
        case ast.Subscript(value=parts, slice=index):
            texts = map(ast.unparse, [parts, *_values_of(file, parts)])
            return any(map(_MAKES_PARTS.search, texts)) and _uses_rank(file, index)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            return bool(_TAKES_A_PART.fullmatch(name)) and any(
                _uses_rank(file, argument) for argument in arguments
            )
        case ast.Compare(left=ast.BinOp(op=ast.Mod()), comparators=[share]):
            return _uses_rank(file, share)
    return False


def _uses_rank(file: str, node: ast.expr) -> bool:
    """Directly, or through a sum or a product such as `start = rank * count`."""
    computed = (value for value in _values_of(file, node) if _is_arithmetic(value))
    return any(mentions_rank(file, part.lineno, ast.unparse(part)) for part in [node, *computed])


def _values_of(file: str, node: ast.expr) -> list[ast.expr]:
    definitions = (s for name in _names(node) for s in _definitions(file).get(name, ()))
    return [statement.value for statement in definitions if isinstance(statement, ast.Assign)]


def _is_arithmetic(value: ast.expr) -> bool:
    return any(isinstance(part, ast.BinOp) for part in getattr(value, "elts", [value]))
