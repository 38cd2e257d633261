"""What a script and its own modules use of torch, read from their source without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nbdist.machine.parsing import parse_python

_MOST_FILES = 200
# Code under such a condition was written with other versions in mind.
_VERSION_TEST = re.compile(
    r"hasattr|getattr|version|available|torch_?\d|torch_(ge|gt|le|lt|greater|less)|type_checking",
    re.IGNORECASE,
)
_CATCHES_ABSENCE = re.compile(r"AttributeError|ImportError|ModuleNotFoundError|Exception")
_ALWAYS_RUN = (ast.Module, ast.Expr, ast.Assign, ast.With, ast.withitem, ast.Call, ast.keyword)


@dataclass(frozen=True)
class TorchUse:
    name: str  # such as torch.nn.functional.relu
    file: str
    line: int
    certain: bool  # it is reached whenever the script runs


@dataclass(frozen=True)
class Source:
    uses: tuple[TorchUse, ...] = ()
    bf16: bool = False  # the script itself passes bf16=True or mixed_precision="bf16"


def read_source(file: str, text: str | bytes, root: Path) -> Source:
    """`root` is the folder from which the script imports its own modules."""
    script = _parse(text)
    uses = list(_Uses(script, file, certain=True))
    seen, pending = {Path(file)}, list(_own_modules(script, root, Path(file).parent))
    while pending and len(seen) < _MOST_FILES:
        if (path := pending.pop()) not in seen:
            seen.add(path)
            tree = _parse(read_if_possible(path))
            uses += _Uses(tree, str(path), certain=False)
            pending += _own_modules(tree, root, path.parent)
    return Source(tuple(uses), any(map(_asks_for_bf16, ast.walk(script))))


def read_if_possible(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _parse(text: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as those about a bad escape in the script
            return parse_python(text)
    except (SyntaxError, ValueError, RecursionError):  # its interpreter may be newer than ours
        return parse_python("")


def _asks_for_bf16(node: ast.AST) -> bool:
    if not (isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant)):
        return False
    return (node.arg, node.value.value) in (("bf16", True), ("mixed_precision", "bf16"))


def _own_modules(tree: ast.Module, root: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        base, names = root, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            if node.level:
                base = folder.joinpath(*[".."] * (node.level - 1)).resolve()
            else:
                base = root
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            names.append(node.module or "")
        for stem in (base.joinpath(*name.split(".")) for name in names):
            yield from filter(Path.is_file, [Path(f"{stem}.py"), stem / "__init__.py"])


class _Uses:
    """The uses in one file, less those that it guards or may have redefined."""

    def __init__(self, tree: ast.Module, file: str, certain: bool) -> None:
        self._tree, self._file, self._certain = tree, file, certain
        nodes = list(ast.walk(tree))
        self._aliases = _aliases(nodes)
        self._provided = {name for node in nodes if (name := _tested_or_set(node))}

    def __iter__(self) -> Iterator[TorchUse]:
        pending: list[tuple[ast.AST, bool]] = [(self._tree, self._certain)]
        while pending:
            node, certain = pending.pop()
            names = [name for _, name in _imports(node)] or self._dotted(node)
            for name in names:
                if name.startswith("torch.") and self._provided.isdisjoint(name.split(".")):
                    yield TorchUse(name, self._file, getattr(node, "lineno", 0), certain)
            if not names and not is_guard(node):
                certain &= isinstance(node, _ALWAYS_RUN)
                pending += [(child, certain) for child in reversed(_children(node))]

    def _dotted(self, node: ast.AST) -> list[str]:
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts], node.value
        if parts and isinstance(node, ast.Name) and node.id in self._aliases:
            return [".".join([self._aliases[node.id], *parts])]
        return []


def _imports(node: ast.AST) -> list[tuple[ast.alias, str]]:
    if isinstance(node, ast.Import):
        return [(alias, alias.name) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [(alias, f"{module}.{alias.name}".removesuffix(".*")) for alias in node.names]
    return []


def _aliases(nodes: list[ast.AST]) -> dict[str, str]:
    """The names that stand for one imported thing throughout the file, as `F` does."""
    meanings: dict[str, set[str]] = {}
    for node in nodes:
        for alias, name in _imports(node):
            bound = alias.asname or alias.name.partition(".")[0]
            plain = isinstance(node, ast.Import) and not alias.asname
            meanings.setdefault(bound, set()).add(bound if plain else name)
    rebound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    rebound |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return {
        bound: names.pop()
        for bound, names in meanings.items()
        if len(names) == 1 and bound not in rebound
    }


def _tested_or_set(node: ast.AST) -> object:
    match node:
        case ast.Attribute(ctx=ast.Store()):
            return node.attr
        case ast.Call(ast.Name("hasattr" | "getattr" | "setattr"), [_, ast.Constant(name), *_]):
            return name
    return None


def is_guard(node: ast.AST) -> bool:
    """Whether the code in it was written for the case that something is missing."""
    if isinstance(node, ast.Try):
        caught = [ast.unparse(each.type) if each.type else "Exception" for each in node.handlers]
        return any(map(_CATCHES_ABSENCE.search, caught))
    if isinstance(node, ast.With):
        return any(_CATCHES_ABSENCE.search(ast.unparse(item)) for item in node.items)
    return isinstance(node, ast.If | ast.IfExp) and _tests_the_version(node.test)


def _tests_the_version(test: ast.expr) -> bool:
    return bool(_VERSION_TEST.search(ast.unparse(test).replace("cuda.is_available", "")))


def _children(node: ast.AST) -> list[ast.AST]:
    """Annotations are left out: many are never evaluated."""
    annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
    return [child for child in ast.iter_child_nodes(node) if child not in annotations]
