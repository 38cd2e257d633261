"""A source file as highlighted lines, without its secrets."""

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from nbdist.common.secrets import Secrets
from nbdist.common.source_masking import mask_source
from nbdist.views.markup import Content, Html, joined, tag

_CLASSES = (
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "definition"),
    (Name.Class, "definition"),
    (Name.Decorator, "definition"),
)


def listing_html(text: str, secrets: Secrets) -> Html:
    lines: list[list[Content]] = [[]]
    for _, kind, token in PythonLexer().get_tokens_unprocessed(mask_source(text, secrets)):
        name = next((name for general, name in _CLASSES if kind in general), None)
        for index, piece in enumerate(token.split("\n")):
            if index:
                lines.append([])
            if piece:
                lines[-1].append(tag(f"span.{name}", piece) if name else piece)
    if not lines[-1]:
        lines.pop()
    return joined(
        tag("div", tag("a.gutter", str(number)), tag("span.code", line), data_line=number)
        for number, line in enumerate(lines, 1)
    )
