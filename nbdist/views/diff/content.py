"""The differences between two runs, as text and as HTML."""

from collections import Counter
from collections.abc import Iterator
from textwrap import indent

from nbdist.common.grouping import shared_start
from nbdist.common.wording import clip, counted
from nbdist.diagnose.diff import Diff, Difference
from nbdist.diagnose.diff.notes import parting_sentence
from nbdist.views.html import table
from nbdist.views.markup import Html, asset, tag
from nbdist.views.text import aligned

MOST_OF_A_SECTION = 12
MOST_PATCHES = 6
WIDEST_VALUE = 60

_TONES = {"-": "bad", "+": "good", "@": "quiet"}


def diff_text(diff: Diff) -> str:
    paragraphs = ["\n".join([_headline(diff), *(f"  {line}" for line in _runs(diff))])]
    if diff.differences:
        paragraphs.append(indent("\n".join(aligned(_rows(diff))), "  "))
    paragraphs += [indent(f"{title}\n{patch}", "  ") for title, patch in _patches(diff)]
    return "\n\n".join([*paragraphs, indent("\n".join(diff.notes), "  ")])


def diff_html(diff: Diff) -> Html:
    patches = (
        (tag("p.caption", title), tag("pre", map(_patch_line, patch.splitlines())))
        for title, patch in _patches(diff)
    )
    return tag(
        "div.diff",
        tag("style", asset("diff.css")),
        tag("p.title", tag("b", _headline(diff))),
        (tag("p", line) for line in _runs(diff)),
        table(_rows(diff)) if diff.differences else None,
        patches,
        tag("div.notes", (tag("p", note) for note in diff.notes)),
    )


def _headline(diff: Diff) -> str:
    if diff.same:
        return "✓ The runs do not differ."
    if diff.partings:
        return f"≠ {parting_sentence(diff)}."
    found = f"≠ The runs have {counted(len(diff.differences), 'difference')}"
    if any(ours.keys() & theirs.keys() for ours, theirs in diff.curves.values()):
        return f"{found}, but agree in every step that both have made."
    return f"{found}."


def _runs(diff: Diff) -> list[str]:
    return [f"{label}: {run}" for label, run in zip("AB", diff.runs, strict=True)]


def _rows(diff: Diff) -> list[list[str]]:
    rows, totals = [["", "A", "B"]], Counter(d.section for d in diff.differences)
    seen: Counter[str] = Counter()
    for difference in diff.differences:
        section = difference.section
        seen[section] += 1
        if seen[section] == MOST_OF_A_SECTION + 1:
            rows.append([f"{section}: {totals[section] - MOST_OF_A_SECTION:,} more", "", ""])
        elif seen[section] <= MOST_OF_A_SECTION:
            rows.append([difference.what, *_values(difference)])
    return rows


def _values(difference: Difference) -> list[str]:
    """Long values are shown from a little before where they differ."""
    blank = "(no such lines)" if difference.patch else "(empty)"
    values = difference.a, difference.b
    texts = ["(not set)" if v is None else " ".join(v.split()) or blank for v in values]
    start = shared_start(*texts) - WIDEST_VALUE // 3
    if start > 0 and max(map(len, texts)) > WIDEST_VALUE:
        texts = [f"…{text[start:]}" for text in texts]
    return [clip(text, WIDEST_VALUE) for text in texts]


def _patches(diff: Diff) -> Iterator[tuple[str, str]]:
    for difference in [d for d in diff.differences if d.patch][:MOST_PATCHES]:
        yield f"{difference.name} (- A, + B)", difference.patch


def _patch_line(line: str) -> Html:
    return tag("span", f"{line}\n", data_tone=_TONES.get(line[:1]))
