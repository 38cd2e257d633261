"""One file that tells somebody else what happened, with the secrets taken out."""

import getpass
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from html import escape, unescape
from pathlib import Path
from typing import TYPE_CHECKING

from nbdist.common.grouping import group_by_value
from nbdist.common.masking import mask_environment, mask_user
from nbdist.common.paths import expanded
from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.common.wording import name_ranks, sentence
from nbdist.diagnose.diff import Diff
from nbdist.errors import NbdistError
from nbdist.protocol.evidence import RankVersions
from nbdist.protocol.verdict import Verdict
from nbdist.protocol.version import __version__
from nbdist.state import RunState
from nbdist.views import html, text
from nbdist.views.diff.content import diff_html, diff_text
from nbdist.views.diff.curves import diff_plots
from nbdist.views.gauges import gauges, memory_table
from nbdist.views.markup import Content, Html, asset, tag
from nbdist.views.outputs import excerpts
from nbdist.views.plot import Plotter
from nbdist.views.plot_image import plot_html
from nbdist.views.stacks import stacks_text
from nbdist.views.timeline.curves import CurvePlotter
from nbdist.views.timeline.summary import summary_text

if TYPE_CHECKING:
    from nbdist.cluster import ClusterCore

OUTPUT_LINES = {".html": 500, ".md": 40}  # a bug tracker takes only so much

_RELEVANT = re.compile(
    r"(CUDA|NCCL|GLOO|TORCH|PYTORCH|NVIDIA|OMP|MKL|HF|HUGGING|TRANSFORMERS|TOKENIZERS|ACCELERATE"
    r"|FSDP|DEEPSPEED|DS|WANDB|SLURM|RAY|MASTER|WORLD|LOCAL|FI|UCX|LD|PYTHON)(_|PATH$)"
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def check_report_path(path: str | os.PathLike[str]) -> Path:
    """Refuse a file that cannot be written, so that a long run need not end in that."""
    file = expanded(path)
    if file.suffix.lower() not in OUTPUT_LINES:
        raise NbdistError(f"A report is HTML or Markdown, so end '{path}' in .html or .md.")
    if not file.parent.is_dir():
        raise NbdistError(f"There is no folder '{file.parent}' for the report; create it first.")
    return file


def write_report(
    path: str | os.PathLike[str],
    verdict: Verdict,
    state: RunState | None = None,
    stacks: str | None = None,
    environment: Mapping[str, str] | None = None,
    secrets: Secrets | None = None,
) -> Path:
    """Write a self-contained page, or Markdown for a bug report, by the ending of `path`.

    Leave `environment` out where the verdict is not about this machine, as for a log.
    """
    file = check_report_path(path)
    mask = _masker(secrets or Secrets(secrets_in_launch({**os.environ, **(environment or {})})))
    texts = {"Stacks": stacks or "", "Versions": "", "Environment": _variables(environment or {})}
    if state is not None:
        texts["Versions"] = _versions(state)
    if file.suffix.lower() == ".html":
        write = _page
    else:
        write = _markdown
    return _save(file, write(verdict, state, texts, mask))


def write_diff_report(path: str, diff: Diff) -> Path:
    file, mask = check_report_path(path), _masker(Secrets())
    if file.suffix.lower() == ".md":
        return _save(file, f"## nbdist: diff\n\n{_fenced(mask(diff_text(diff)))}\n")
    content = _masked(diff_html(diff), mask), map(plot_html, diff_plots(diff))
    return _save(file, _document("diff", html.styled(content)))


def _save(file: Path, content: str) -> Path:
    try:
        file.write_text(content, encoding="utf-8", errors="replace")
    except OSError as error:
        raise NbdistError(f"Cannot write '{file}' ({error.strerror}); name another file.") from None
    return file


def write_log_report(path: str, verdict: Verdict, logs: Iterable[str]) -> Path:
    file = check_report_path(path)
    if any(expanded(log).resolve() == file.resolve() for log in logs):
        raise NbdistError(f"The report would replace the log {path}: rename it.")
    return write_report(file, verdict)


def write_cluster_report(
    path: str | os.PathLike[str], cluster: "ClusterCore", verdict: Verdict
) -> Path:
    from nbdist.launching import shared_environment

    file = check_report_path(path)
    stacks = stacks_text(cluster.stacks())
    environment = cluster.spec.env
    if cluster.spec.on_this_machine:  # elsewhere, the ranks do not inherit the kernel's variables
        environment = shared_environment(cluster.spec)
    with cluster.lock:
        return write_report(file, verdict, cluster.state, stacks, environment, cluster.secrets)


def _masker(secrets: Secrets) -> Callable[[str], str]:
    user = None
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return lambda words: mask_user(secrets.mask(words), user)


def _versions(state: RunState) -> str:
    """The ranks' own, since the kernel may have another environment."""
    by_rank = {}
    for rank in state.ranks:
        for noted in rank.noted(RankVersions)[-1:]:
            libraries = [f"{name} {version}" for name, version in noted.libraries.items()]
            by_rank[rank.rank] = ", ".join(
                [f"Python {noted.python} on {noted.platform}", *libraries]
            )
    lines = [
        f"{sentence(name_ranks(ranks))}: {versions}"
        for versions, ranks in group_by_value(by_rank).items()
    ]
    return "\n".join([f"nbdist {__version__}", *lines])


def _variables(environment: Mapping[str, str]) -> str:
    return "\n".join(
        f"{name}={value}"
        for name, value in sorted(mask_environment(environment).items())
        if _RELEVANT.match(name) or environment[name] != os.environ.get(name)
    )


def _page(
    verdict: Verdict, state: RunState | None, texts: dict[str, str], mask: Callable[[str], str]
) -> str:
    parts: dict[str, Content] = {"heading": tag("b.name", "nbdist report")}
    drawers: dict[str, Content] = {name: body and tag("pre", body) for name, body in texts.items()}
    if state is not None:
        parts.update(html.sections(state), plot=plot_html(Plotter().plot(state)))
        parts["curves"] = map(plot_html, CurvePlotter().plots(state))
        output = html.output_html(excerpts(state, OUTPUT_LINES[".html"]))
        drawers = {"Memory": parts["memory"], **drawers, "Output": output}
    parts["verdict"] = map(html.verdict_html, [verdict, *(state.warnings if state else ())])
    parts["controls"] = tag("span.faint.small", time.strftime("%Y-%m-%d %H:%M %Z"))
    body = html.styled(_masked(html.board(parts, drawers, tabs=None), mask), board=True)
    return _document(verdict.cause or verdict.outcome, body)


def _document(title: str, body: Html) -> str:
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"nbdist: {title}"),
        tag("style", asset("report.css")),
    )
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


def _masked(markup: Html, mask: Callable[[str], str]) -> Html:
    """Mask the finished markup's text and tooltips, so that no part can be forgotten."""
    words = re.compile(r'(?<=>)[^<]+|(?<= title=")[^"]+')
    return Html(words.sub(lambda found: escape(mask(unescape(found[0]))), markup))


def _markdown(
    verdict: Verdict, state: RunState | None, texts: dict[str, str], mask: Callable[[str], str]
) -> str:
    findings = [verdict, *(state.warnings if state else ())]
    sections = {"Verdict": "\n\n".join(map(text.verdict_text, findings))}
    if state is not None:
        run = text.heading_text(state), text.grid_text(state), text.step_text(state)
        memory = text.gauges_text(gauges(state)), "\n".join(text.aligned(memory_table(state)))
        sections |= {
            "Run": "\n\n".join(run),
            "Training": summary_text(state),
            "Memory": "\n\n".join(memory),
        }
        texts = {**texts, "Output": text.output_text(state, OUTPUT_LINES[".md"])}
    written = [
        f"### {name}\n\n{_fenced(mask(body))}" for name, body in (sections | texts).items() if body
    ]
    return "\n\n".join([f"## nbdist: {verdict.cause or verdict.outcome}", *written]) + "\n"


def _fenced(body: str) -> str:
    """The fence is longer than any inside, so that text from a log cannot become Markdown."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"
