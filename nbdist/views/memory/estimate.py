"""An estimate as text and as HTML."""

from nbdist.common.units import size
from nbdist.estimation.workload import COMMUNICATOR_BYTES, FRAGMENTATION, Estimate
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES
from nbdist.views.markup import Html, joined, spaced, tag

_BAR_WIDTH = 24
_BREAK = Html("<br>")


def estimate_text(estimate: Estimate) -> str:
    width = max(map(len, estimate.parts))
    rows = [
        f"  {part:{width}}  {amount:>9}  {bar}".rstrip() for part, amount, bar in _rows(estimate)
    ]
    return "\n".join([_headline(estimate), _setup(estimate), "", *rows, "", *_notes(estimate)])


def estimate_html(estimate: Estimate) -> Html:
    """A plain table, which survives in a notebook that is not trusted."""
    rows = (
        tag(
            "tr",
            tag("td", part, style="text-align:left"),
            tag("td", amount),
            tag("td", bar, style="text-align:left;color:var(--jp-brand-color1)"),
        )
        for part, amount, bar in _rows(estimate)
    )
    return joined(
        tag("p", tag("b", _headline(estimate)), _BREAK, _setup(estimate)),
        tag("table", rows, style="margin-left:0"),
        tag("p", spaced(_notes(estimate), _BREAK)),
    )


def _headline(estimate: Estimate) -> str:
    peak = f"{size(estimate.peak_bytes)} of tensors per rank, in {estimate.peak.phase}"
    if estimate.gpu_memory is None:
        return f"The peak is {peak}."
    spare = estimate.gpu_memory - estimate.peak_bytes - estimate.overhead_bytes
    card = size(estimate.gpu_memory)
    if estimate.fits:
        return f"✓ It fits in {card} with {size(spare)} to spare: the peak is {peak}."
    if estimate.peak_bytes <= estimate.gpu_memory:
        return f"✗ With overhead it may exceed {card} by {size(-spare)}: the peak is {peak}."
    return f"✗ It does not fit in {card}: the peak is {peak}."


def _setup(estimate: Estimate) -> str:
    work, peak = estimate.workload, estimate.peak
    if work.nproc > 1:
        ranks = f"{work.strategy.upper()} over {work.nproc} ranks"
    else:
        ranks = "1 rank"
    facts = [
        work.model,
        f"{_count(peak.parameters)} parameters, {_count(peak.trainable)} trainable",
        work.dtype,
        f"LoRA r={work.lora_r}" if work.lora_r else "",
        f"batch {work.batch_size} × {work.seq_len} tokens",
        "checkpointing" if work.checkpointing else "",
        ranks,
    ]
    return " · ".join(filter(None, facts))


def _count(parameters: int) -> str:
    if parameters >= 1e9:
        return f"{parameters / 1e9:.3g}B"
    if parameters >= 1e6:
        return f"{parameters / 1e6:.3g}M"
    return f"{parameters / 1e3:.3g}k"


def _rows(estimate: Estimate) -> list[tuple[str, str, str]]:
    return [
        (part, size(count), "█" * round(_BAR_WIDTH * count / estimate.peak_bytes))
        for part, count in estimate.parts.items()
    ]


def _notes(estimate: Estimate) -> list[str]:
    work = estimate.workload
    nccl = ""
    if work.nproc > 1:
        nccl = f", {size(COMMUNICATOR_BYTES)} for NCCL"
    on_gpu = work.device == "cuda"
    if on_gpu:
        kernels = "as a GPU's kernels would run it"
    else:
        kernels = "with the CPU's kernels"
    notes = [
        f"Overhead on a GPU, assumed and not in the peak: {size(estimate.overhead_bytes)} "
        f"({size(CUDA_CONTEXT_BYTES)} for the CUDA context{nccl}, "
        f"{FRAGMENTATION:.0%} for fragmentation).",
        f"Counted over one AdamW step on fake tensors, {kernels}.",
    ]
    if work.quantize:
        notes.append(
            f"The {work.quantize} weights are by arithmetic, not simulated; "
            f"all else stays in {work.dtype}."
        )
    return notes
