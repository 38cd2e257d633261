"""A search as text, as HTML and as the data of its chart."""

from collections.abc import Sequence
from typing import Any, TextIO

from nbdist.bisection.search import BisectionCore
from nbdist.bisection.trial import Trial, where_it_broke
from nbdist.common.units import duration, size
from nbdist.protocol.verdict import Verdict
from nbdist.views import html
from nbdist.views.markup import Html, joined, prose, spaced, tag
from nbdist.views.phrases import SYMBOLS, Tone
from nbdist.views.text import verdict_text

_STATUS_TONES: dict[str, Tone] = {
    "searching": "active",
    "paused": "held",
    "stopped": "quiet",
    "failed": "bad",
    "done": "good",
}
_OUTCOME_TONES: dict[str, Tone] = {"ok": "good", "oom": "bad", "failed": "warn", "hung": "warn"}


def trial_text(name: str, trial: Trial) -> str:
    symbol = SYMBOLS[_OUTCOME_TONES[trial.outcome]]
    facts = f"{_outcome(trial)}, peak {_peak(trial)}, {duration(trial.seconds)}"
    return f"{symbol} {name}={trial.value}: {facts}"


def print_trials(search: BisectionCore, stream: TextIO) -> None:
    """Each notice and each trial, as it comes."""
    printed: set[object] = set()

    def catch_up() -> None:
        name = search.subject.range.name
        lines: list[tuple[object, str]] = [(notice, notice) for notice in search.notices]
        # Not by position: the trials start again if the value turns out to be in a config.
        lines += [(trial.seconds, trial_text(name, trial)) for trial in search.trials]
        for key, line in lines:
            if key not in printed:
                printed.add(key)
                print(line, file=stream, flush=True)

    catch_up()
    search.watch(catch_up)


def conclusion_text(findings: list[str], verdict: Verdict | None) -> str:
    lines = list(findings)
    if verdict:
        lines.append(verdict_text(verdict))
    return "\n".join(lines)


def bisection_text(search: BisectionCore) -> str:
    subject = search.subject
    trials = [trial_text(subject.range.name, trial) for trial in search.trials]
    heading = f"{subject.range} · {subject.title} · {search.status.upper()}"
    conclusion = conclusion_text(search.findings(), search.verdict)
    return "\n".join([heading, *search.notices, *trials, conclusion])


def sections(search: BisectionCore, *, live: bool) -> dict[str, Html]:
    subject, status = search.subject, search.status
    badge = "PAUSING" if search.pausing else status.upper()
    if search.trying:
        badge += f" trying {search.trying}"
    heading = (
        tag("b.name", str(subject.range)),
        tag("span.faint", subject.title),
        tag("span.status", badge, data_tone=_STATUS_TONES[status]),
    )
    return {
        "heading": spaced(heading),
        "notices": joined(tag("p.notice", prose(notice)) for notice in search.notices),
        "trials": _table(search, live=live),
        "findings": _findings(search),
    }


def board(parts: dict[str, Any]) -> Html:
    """The layout that the widget and its saved copy share."""

    def slot(name: str) -> Html:
        return tag("div", parts.get(name), data_slot=name)

    return tag(
        "div.board.bisection",
        slot("age"),
        tag("div.top", slot("heading"), slot("controls")),
        map(slot, ("problem", "findings")),
        tag("div.usage", slot("trials"), slot("chart")),
        map(slot, ("opened", "notices")),
    )


def chart(search: BisectionCore) -> dict[str, Any]:
    """Peaks against values, with the limits and the bracket that is still open."""
    span, trials = search.subject.range, search.trials
    latest = {rank: u.limit for t in trials for rank, u in enumerate(t.usage) if u.limit}
    peaks = [peak for trial in trials for peak in trial.peak_bytes if peak]
    top = max([*peaks, min(latest.values(), default=1)])
    if top > 2**31:
        unit, scale = ("GiB", 2**30)
    else:
        unit, scale = ("MiB", 2**20)
    # GPUs differ by a few bytes, which must not add a line each; a far limit must not flatten all.
    limits = {size(limit): limit for limit in latest.values() if limit < 1.1 * top}
    axis_top = None
    if trials:
        axis_top = 1.2 * top / scale
    return {
        "name": span.name,
        "unit": unit,
        "range": [span.low, span.high],
        "bracket": [search.fits or span.low, search.fails or span.high],
        "trying": search.trying,
        "top": axis_top,
        "limits": [{"at": at / scale, "text": f"limit {text}"} for text, at in limits.items()],
        "trials": [
            {
                "value": trial.value,
                "outcome": trial.outcome,
                "peak": _plotted(trial) / scale,
                "text": trial_text(span.name, trial),
            }
            for trial in sorted(trials, key=lambda trial: trial.value)
        ],
    }


def _findings(search: BisectionCore) -> Html:
    if not search.trials:
        return Html()
    answer, *rest = search.findings()
    good = search.fits is not None and search.status == "done"
    if good:
        tone = "good"
    elif search.status in ("done", "failed"):
        tone = "bad"
    else:
        tone = "quiet"
    lines = [tag("p.title", tag("b", prose(answer))), *(tag("p", prose(line)) for line in rest)]
    verdict = None
    if search.verdict:
        verdict = html.verdict_html(search.verdict)
    return joined(tag("div.verdict", lines, data_tone=tone), verdict)


def _table(search: BisectionCore, *, live: bool) -> Html:
    if not search.trials:
        relaunches = search.subject.opens
        note = ""
        if relaunches:
            note = "The first trial also imports the libraries."
        return tag("p.faint", note)
    names = (search.subject.range.name, "outcome", "peak", "time")
    rows = (_row(trial, opens=live and search.subject.opens) for trial in search.trials)
    return tag("table.figures", tag("tr", (tag("th", name) for name in names)), rows)


def _row(trial: Trial, *, opens: bool) -> Html:
    tone = _OUTCOME_TONES[trial.outcome]
    outcome = (tag("span.symbol", SYMBOLS[tone], data_tone=tone), " ", _outcome(trial))
    cells: Sequence[Any] = [str(trial.value), outcome, _peak(trial), duration(trial.seconds)]
    if opens and trial.outcome != "ok":
        purpose = "Run this trial again, and keep its ranks where it failed"
        button = tag("button", "Open", data_search="open", data_value=trial.value, title=purpose)
        cells = [*cells, button]
    return tag("tr", (tag("td", cell) for cell in cells))


def _outcome(trial: Trial) -> str:
    what = {"ok": "fits", "oom": "out of memory"}.get(trial.outcome, trial.outcome)
    return what + where_it_broke(trial)


def _highest(trial: Trial) -> int | None:
    """Of the ranks that broke, if any did: the others only waited for them."""
    peaks = [trial.peak_bytes[rank] for rank in trial.ranks] or trial.peak_bytes
    return max(filter(None, peaks), default=None)


def _plotted(trial: Trial) -> int:
    """A trial that ran out never reached its peak, and is drawn at the limit that it met."""
    limits = [trial.usage[rank].limit for rank in trial.ranks if trial.outcome == "oom"]
    return min(filter(None, limits), default=_highest(trial) or 0)


def _peak(trial: Trial) -> str:
    highest = _highest(trial)
    if highest is None:
        return "unknown"
    if trial.outcome == "oom":
        return f"≥ {size(highest)}"
    return size(highest)
