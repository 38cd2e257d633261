"""Questions about the user's source."""

import ast
import functools
import linecache
import re

from nbdist.machine.parsing import parse_python

# What may stand beside `rank` in a name for the process's own. `lora_rank` is a matrix's.
_QUALIFIERS = frozenset(
    """
    global local world node machine process proc worker gpu device group mesh parallel data model
    tensor pipeline expert context dist distributed ddp fsdp dp tp pp ep cp sp mp mpi ompi pmi hvd
    slurm comm my own this current cur self get env is on if only not main master root leader
    first last zero id idx index
    """.split()  # noqa: SIM905
)
_ROLE = re.compile(r"is_\w*(main|master|leader|zero)|process_index|procid", re.IGNORECASE)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READS_RANK = re.compile(r"(int\()?[\w.]*(get_\w*rank\(|environ|getenv)")
_TAKES_SIZES = re.compile(r"Linear|Embedding|Conv\dd|(new_)?(zeros|empty|randn?)")
_NAMES = re.compile(r"[\w.]+")


@functools.lru_cache(maxsize=64)
def statements(file: str) -> list[ast.stmt]:
    try:
        tree = parse_python("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # edited since it was loaded
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _lines(statement: ast.stmt) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def around(file: str, line: int) -> list[ast.stmt]:
    """The statements that hold the line, the innermost first."""
    return [statement for statement in reversed(statements(file)) if line in _lines(statement)]


def statement_lines(file: str, line: int) -> range:
    """The lines of the statement at `line`; of a compound statement, only its header's."""
    holding = around(file, line)
    if not holding:
        return range(line, line + 1)
    innermost = min(reversed(holding), key=lambda statement: len(_lines(statement)))
    body = getattr(innermost, "body", None)
    if body:
        return range(innermost.lineno, max(body[0].lineno, line + 1))
    return _lines(innermost)


@functools.lru_cache(maxsize=4096)
def depends_on_rank(file: str, line: int) -> bool:
    """Whether the line is in a branch of an `if` that tests the rank."""
    tests = (node.test for node in around(file, line) if isinstance(node, ast.If))
    return any(tests_rank(file, test) for test in tests)


def tests_rank(file: str, test: ast.expr) -> bool:
    return any(mentions_rank(file, test.lineno, text) for text in _conditions(test))


def mentions_rank(file: str, line: int, text: str) -> bool:
    """Whether some name in this text, which is from that line, stands for the process's rank."""
    scopes = [n for n in around(file, line) if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    names = set(_NAMES.findall(text))
    if scopes:  # a layer's own `rank` may hide the script's
        names -= _sizes_in(scopes[-1])
    if not names.isdisjoint(_rank_aliases(file)):
        return True
    return any(map(_is_named_as_rank, names - _sizes_in_file(file)))


def _conditions(test: ast.expr) -> list[str]:
    """Less those that only ask whether a launcher started the script."""
    if isinstance(test, ast.BoolOp):
        return [text for part in test.values for text in _conditions(part)]
    text = ast.unparse(test)
    if text.endswith((" != -1", " == -1", " > -1", " >= 0", " in os.environ")):
        return []
    return [text]


def _is_named_as_rank(name: str) -> bool:
    owner, _, last = name.rpartition(".")
    if "lora" in owner.lower():
        return False
    words = {word.lower() for word in _WORDS.findall(last)}
    return bool(_ROLE.search(last)) or words - _QUALIFIERS == {"rank"}


@functools.lru_cache(maxsize=256)
def _sizes_in(scope: ast.stmt) -> frozenset[str]:
    """Names that are used as a layer's size or divided by, as no process's rank can be: it is 0."""
    sizes: list[ast.expr] = []
    for node in ast.walk(scope):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            sizes.append(node.right)
        elif isinstance(node, ast.Call):
            sizes += [keyword.value for keyword in node.keywords if keyword.arg == "r"]
            if _TAKES_SIZES.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
                sizes += node.args
    return frozenset(ast.unparse(s) for s in sizes if isinstance(s, ast.Name | ast.Attribute))


@functools.lru_cache(maxsize=64)
def _sizes_in_file(file: str) -> frozenset[str]:
    """Outside functions and classes, and attributes such as `args.rank` anywhere."""
    sizes: set[str] = set()
    for node in statements(file):
        if node.col_offset == 0:
            nested = isinstance(node, ast.FunctionDef | ast.ClassDef)
            sizes.update(n for n in _sizes_in(node) if not nested or n.startswith("args."))
    return frozenset(sizes)


@functools.lru_cache(maxsize=64)
def _rank_aliases(file: str) -> set[str]:
    """Names such as `r` in `r = dist.get_rank()`, and then `master` in `master = r == 0`."""
    aliases: set[str] = set()
    assignments = (node for node in statements(file) if isinstance(node, ast.Assign))
    for node in sorted(assignments, key=lambda node: node.lineno):
        targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for target, value in zip(targets, values, strict=False):
            if isinstance(value, ast.Compare) or _READS_RANK.match(ast.unparse(value)):
                names = set(_NAMES.findall(" ".join(_conditions(value))))
                if names & aliases or any(map(_is_named_as_rank, names - _sizes_in_file(file))):
                    aliases.add(ast.unparse(target))
    return aliases
