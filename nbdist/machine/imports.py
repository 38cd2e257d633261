"""Whether a script compiles and can import what it names. It is read, and never run.

The ranks' own interpreter is asked, since its grammar and its packages may differ from ours.
"""

import ast
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from nbdist.machine.isolated import NoAnswer, ask_fresh_process
from nbdist.machine.script import is_guard
from nbdist.protocol.records import Record

TIME_LIMIT = 60.0
CELL = "<cell>"

_MOST_FILES = 200
# After any of these, a module may be importable that is not now.
_EXTENDS_THE_PATH = re.compile(
    rb"sys\.(?:path|modules|meta_path)|addsitedir|pip\W+install|rootutils"
)


class ImportProblem(Record, frozen=True):
    file: str
    line: int
    error: str  # as Python would print it
    module: str | None  # the missing one; None for a syntax error
    certain: bool  # the line is reached whenever the script runs


def check_imports(
    python: str, env: Mapping[str, str], file: str, root: Path, cell: str = ""
) -> list[ImportProblem] | None:
    """`root` is the folder from which the script imports its own modules. None means unknown."""
    try:
        return ask_fresh_process(
            python,
            env,
            "imports.find_problems",
            list[ImportProblem],
            TIME_LIMIT,
            file,
            str(root),
            cell,
        )
    except (NoAnswer, OSError):
        return None


def find_problems(file: str, root: str, cell: str) -> list[ImportProblem]:
    sys.path[:] = [root, *sys.path[:-1]]  # the last is our working directory, which a script lacks
    warnings.simplefilter("ignore")
    reader = _Reader(Path(root).resolve())
    if file == CELL:
        reader.read(file, cell.encode(), certain=True)
    else:
        reader.read(file, Path(file).read_bytes(), certain=True)
    return reader.problems


class _Reader:
    """Follows the imports through the script's own modules."""

    def __init__(self, root: Path) -> None:
        self.problems: list[ImportProblem] = []
        self._root = root
        self._seen: set[tuple[str, bool]] = set()
        self._path_may_grow = False

    def read(self, file: str, source: bytes, *, certain: bool, package: str = "") -> None:
        try:
            compile(source, file, "exec", dont_inherit=True)  # finds more than the parser does
        except (SyntaxError, ValueError) as error:
            text = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
            line = getattr(error, "lineno", None) or 1
            self.problems.append(ImportProblem(file, line, text, None, certain))
            return
        self._path_may_grow |= _EXTENDS_THE_PATH.search(source) is not None
        tree = ast.parse(source)
        certain_lines = set(always_run(tree, is_script=not self._seen))
        for node in _unguarded_imports(tree):
            reached = certain and node in certain_lines
            for name, required in _modules_of(node, package):
                missing = self._follow(name, reached)
                if missing and required:
                    text = f"ModuleNotFoundError: No module named {missing!r}"
                    sure = reached and not self._path_may_grow
                    self.problems.append(ImportProblem(file, node.lineno, text, missing, sure))

    def _follow(self, name: str, certain: bool) -> str | None:
        """Returns the first part of the dotted name that is missing."""
        top, *parts = name.split(".")
        if top in sys.modules:
            return None
        spec, found = find_spec(top), top
        while spec is not None:
            if not self._is_own(spec):  # a library may make its submodules as it is imported
                return None
            self._read_module(spec, certain)
            if not parts or spec.submodule_search_locations is None:
                return None
            found = f"{found}.{parts[0]}"
            spec = PathFinder.find_spec(parts.pop(0), list(spec.submodule_search_locations))
            if spec is not None:
                spec.name = found
        return found

    def _is_own(self, spec: ModuleSpec) -> bool:
        places = [spec.origin, *(spec.submodule_search_locations or ())]
        paths = [Path(place).resolve() for place in places if place and Path(place).exists()]
        return any(
            path.is_relative_to(self._root) and not path.is_relative_to(sys.prefix)
            for path in paths
        )

    def _read_module(self, spec: ModuleSpec, certain: bool) -> None:
        file = spec.origin or ""
        if file.endswith(".py") and (file, certain) not in self._seen:
            self._seen.add((file, certain))
            if len(self._seen) <= _MOST_FILES:
                self.read(file, Path(file).read_bytes(), certain=certain, package=spec.parent or "")


def _modules_of(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it has to be a module: `from a import b` may also mean a function."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, True) for alias in node.names)
        return
    parts = [node.module] if node.module else []
    if node.level:
        if not package:
            return
        parts.insert(0, package.rsplit(".", node.level - 1)[0])
    module = ".".join(parts)
    yield module, True
    yield from ((f"{module}.{alias.name}", False) for alias in node.names)


def _unguarded_imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not is_guard(node):
        for child in ast.iter_child_nodes(node):
            yield from _unguarded_imports(child)


def always_run(tree: ast.Module, *, is_script: bool) -> Iterator[ast.stmt]:
    """The top-level statements, and those of the functions that they call by name."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}

    def follow(body: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            yield statement
            match statement:
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()])) if is_script:
                    yield from follow(statement.body)
                case ast.Expr(ast.Call(ast.Name(name))) if name in functions:
                    yield from follow(functions.pop(name).body)
            defines = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if not defines and any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                return

    return follow(tree.body)
