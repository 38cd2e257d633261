"""Follows a loss's assignments back to the statement that cut it off from the parameters."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from nbdist.protocol.evidence import GraphCut
from nbdist.protocol.user_code import frame_at, is_users
from nbdist.rank.introspect.syntax import around, statements
from nbdist.rank.introspect.tensors import is_tensor
from nbdist.rank.probes.error_context import ErrorContext
from nbdist.rank.probes.source import enclosing_contexts, is_module, named_in

_CUT = re.compile(r"\.(?:detach|item|numpy|tolist|argmax)\(|\.data\b|torch\.tensor\(")
_NO_GRAD = re.compile(r"no_grad|inference_mode|set_grad_enabled\(False")


def graph_cut(context: ErrorContext) -> Iterator[GraphCut]:
    if "does not require grad" not in context.message or not context.user_frames:
        return
    frame, line = context.user_frames[-1]
    file = frame.f_code.co_filename
    if not sys.modules["torch"].is_grad_enabled():
        off = [node.lineno for node in statements(file) if _turns_grad_off(node)]
        yield GraphCut(frame_at(file, off[0] if off else line, ""), "set_grad_enabled(False)")
        return
    feeding = list(_feeding(file, line))
    values = [value for node in feeding for value in named_in(frame, node).values()]
    cuts = [(node, cut) for node in feeding if (cut := _cut(file, node))]
    sure = (cut for node, cut in cuts if _reads_the_graph(frame, node))
    deeper = (cut for code in _called(values) for cut in _cuts_of_result(code))
    unsure = (cut for node, cut in cuts if cut.how != "torch.tensor()" or node in feeding[:2])
    if found := next(sure, None) or next(deeper, None) or next(unsure, None):
        yield found


def _turns_grad_off(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and "set_grad_enabled(False" in ast.unparse(node)


def _feeding(file: str, line: int) -> Iterator[ast.stmt]:
    """The statement at `line`, then the earlier assignments of its function that it depends on."""
    holding = around(file, line)
    if not holding:
        return
    yield holding[0]
    scope, wanted = _function(holding), _names(holding[0], ast.Load)
    assignments = (n for n in statements(file) if isinstance(n, ast.Assign | ast.AugAssign))
    for node in sorted(assignments, key=lambda node: -node.lineno):
        stored = _names(node, ast.Store)
        if node.lineno < holding[0].lineno and stored & wanted:  # noqa: SIM102
            if _function(around(file, node.lineno)) is scope:
                yield node
                if isinstance(node, ast.AugAssign):
                    kept = wanted
                else:
                    kept = wanted - stored
                wanted = kept | _names(node, ast.Load)


def _function(holding: list[ast.stmt]) -> ast.stmt | None:
    return next((node for node in holding if isinstance(node, ast.FunctionDef)), None)


def _names(node: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _cut(file: str, node: ast.stmt) -> GraphCut | None:
    where, function = frame_at(file, node.lineno, ""), _function(around(file, node.lineno))
    decorators = map(ast.unparse, getattr(function, "decorator_list", ()))
    for context in (*enclosing_contexts(file, node.lineno), *decorators):
        if _NO_GRAD.search(context):
            return GraphCut(where, context)
    found = _CUT.search(ast.unparse(node))
    return found and GraphCut(where, found[0].replace("(", "()"))


def _reads_the_graph(frame: FrameType, node: ast.stmt) -> bool:
    values = list(named_in(frame, node).values())
    values += [weight for module in filter(is_module, values) for weight in module.parameters()]
    return any(tensor.requires_grad for tensor in filter(is_tensor, values))


def _called(values: list[Any]) -> list[CodeType]:
    """The user's own functions and forwards among the values."""
    parts = (part for value in values if is_module(value) for part in value.modules())
    functions = [*values, *(type(part).forward for part in parts)]
    codes = (inspect.unwrap(f).__code__ for f in functions if inspect.isfunction(f))
    return [code for code in dict.fromkeys(codes) if is_users(code.co_filename)]


def _cuts_of_result(code: CodeType) -> Iterator[GraphCut]:
    file, last = code.co_filename, max(line or 0 for *_, line in code.co_lines())
    for node in _feeding(file, last):
        if (cut := _cut(file, node)) and cut.how != "torch.tensor()":
            yield cut
