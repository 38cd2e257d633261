"""Ranks that are on the wrong GPU, or on none."""

import re

from nbdist.common.wording import at, counted
from nbdist.diagnose.live.failures.case import Case, Explanation, describe_tensor
from nbdist.launching.devices import OR_SHARE
from nbdist.protocol.evidence import CudaFacts, ModelFacts, Operands, ThreadDevice
from nbdist.protocol.stages import STAGES

_BIND = '`torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))`'
_RUNS_AHEAD = "CUDA kernels run asynchronously, so the error may come from before this line"


def _visible(cuda: CudaFacts) -> str:
    if cuda.visible is None:
        setting = "is unset"
    else:
        setting = f"is {cuda.visible!r}"
    return f"torch sees {counted(cuda.count, 'GPU')}; CUDA_VISIBLE_DEVICES {setting}"


def no_gpu(case: Case) -> Explanation | None:
    cuda = case.note(CudaFacts)
    if cuda is None or cuda.count or not _wants_a_gpu(case):
        return None
    thing = "NCCL" if "NCCL" in case.text else "a GPU"
    portable = "To run on the CPU, choose the device, bf16 and the backend (nccl or gloo) by "
    portable += "`torch.cuda.is_available()`."
    if cuda.build is None:
        what_happened = f"needed {thing}, but torch {cuda.torch} was built without CUDA."
        fixes = ["Install a CUDA build of torch.", portable]
        return Explanation("no-gpu-visible", what_happened, ["torch.version.cuda is None"], fixes)
    what_happened, evidence = f"needed {thing}, but no GPU is visible.", [_visible(cuda)]
    if case.state.device == "cpu":
        evidence.append("These ranks were launched on the CPU, which hides every GPU from them")
        fixes = ["Launch with `--device cuda`; `%dist_doctor` says if that cannot work.", portable]
        return Explanation("no-gpu-visible", what_happened, evidence, fixes)
    return Explanation("no-gpu-visible", what_happened, evidence)


def _wants_a_gpu(case: Case) -> bool:
    if case.reads_as("arch-unsupported"):
        return "bf16" in case.text or "tf32" in case.text
    counts_gpus = case.where is not None and re.search(
        r"cuda\.(is_available|device_count)", case.where.code
    )
    tripped = case.text.startswith(("AssertionError", "ZeroDivisionError"))
    return case.reads_as("no-gpu-visible") or bool(counts_gpus and tripped)


def too_many_ranks(case: Case) -> Explanation | None:
    cuda = case.note(CudaFacts)
    shared = "Duplicate GPU" in case.text or "using the same GPU" in case.text
    if cuda is None or not cuda.count or not (case.reads_as("too-many-ranks") or shared):
        return None
    evidence = [_visible(cuda), f"This machine runs {cuda.local_ranks} ranks"]
    if cuda.local_ranks > cuda.count:
        ranks = case.state.ranks
        extra = [r.rank for r in ranks if r.node == case.rank.node][cuda.count :]
        fixes = [
            f"Launch with `-n {cuda.count}`, or list more GPUs in CUDA_VISIBLE_DEVICES.",
            OR_SHARE,
        ]
        what_happened = f"had no GPU left: {cuda.local_ranks} ranks share {cuda.count}."
        return Explanation(
            "too-many-ranks", what_happened, evidence, fixes, ranks=extra if shared else None
        )
    if shared:
        return None
    what_happened = f"asked for a GPU beyond cuda:{cuda.count - 1}."
    fixes = ["Pick the device by LOCAL_RANK, never by RANK or by its id in `nvidia-smi`."]
    return Explanation("too-many-ranks", what_happened, evidence, fixes)


def device_map(case: Case) -> Explanation | None:
    model = case.note(ModelFacts)
    refused_by_ddp = "device_ids and output_device" in case.text
    if model is None or not (
        refused_by_ddp or case.reads_as("device-map-with-ddp", "device-not-bound")
    ):
        return None
    firsts = {tensor.device: tensor for tensor in reversed(model.samples)}
    if len(model.device_map) > 1 or (model.device_map and case.reads_as("device-map-with-ddp")):
        what_happened = f"loaded {model.kind} with a device_map over {', '.join(model.device_map)}."
        return Explanation(
            "device-map-with-ddp", what_happened, [*map(describe_tensor, firsts.values())]
        )
    if case.stage != "distribute" or not firsts:
        return None
    evidence = [*map(describe_tensor, firsts.values())]
    if len(firsts) > 1:
        what_happened = f"spread {model.kind} over {', '.join(sorted(firsts))} and then wrapped it."
        return Explanation("device-map-with-ddp", what_happened, evidence)
    if "cpu" in firsts and "device_ids" in case.text:
        fixes = ["Move the model to the rank's GPU first; on the CPU, leave device_ids out."]
        return Explanation("user-error", "gave DDP device_ids for a CPU model.", evidence, fixes)
    return None


def unbound_device(case: Case) -> Explanation | None:
    sure = case.reads_as("device-not-bound")
    if not (sure or case.reads_as("nccl-transport", "env-mismatch")):
        return None
    strays = {
        rank.rank: note
        for rank in case.state.ranks
        for note in rank.noted(ThreadDevice)
        if _is_astray(note)
    }
    if strays:
        rank, note = next(iter(strays.items()))
        if note.used != note.local_rank:
            used = note.used
        else:
            used = note.current
        if note.thread == "MainThread":
            thread = ""
        else:
            thread = f" at the start of {note.thread!r}"
        return Explanation(
            "device-not-bound",
            f"worked on cuda:{used}, which belongs to another rank.",
            [
                f"On rank {rank}, whose GPU is cuda:{note.local_rank}, {note.thread} had cuda:"
                f"{note.current} current and sent a tensor on cuda:{note.used}{at(note.where)}"
            ],
            [f"Call {_BIND}{thread or ' before any CUDA work'}, and make tensors on that device."],
            "proven" if sure else "likely",
            ranks=list(strays),
            where=note.where,
        )
    cuda, operands = case.note(CudaFacts), case.note(Operands)
    tensors = []
    if operands:
        tensors = [t for t in operands.tensors if t.device.startswith("cuda")]
    foreign = [t for t in tensors if cuda and t.device != f"cuda:{cuda.local_rank}"]
    if not sure or cuda is None or not foreign:
        return None
    what_happened = f"used `{foreign[0].name}` on {foreign[0].device}, another rank's GPU."
    evidence = [*map(describe_tensor, tensors[:4]), f"The current device is cuda:{cuda.current}"]
    fix = f"Call {_BIND} before any CUDA work, and in each new thread."
    if cuda.current == cuda.local_rank:
        fix = f"Replace the fixed {foreign[0].device} with the rank's own device."
    return Explanation("device-not-bound", what_happened, evidence, [fix])


def _is_astray(note: ThreadDevice) -> bool:
    """A rank that sees one GPU has no choice, and one that chose another GPU has set it."""
    return note.count > 1 and note.local_rank > 0 and 0 in (note.current, note.used)


def forked(case: Case) -> Explanation | None:
    cuda = case.note(CudaFacts)
    if cuda is None or not case.reads_as("fork-after-cuda"):
        return None
    if cuda.forked_at is None and "forked subprocess" not in case.text:
        return None
    evidence = []
    if cuda.forked_at:
        evidence = [f"The rank forked at {cuda.forked_at}, after CUDA had started"]
    fixes = ['Start the children with `multiprocessing.get_context("spawn")`.']
    if "DataLoader" in case.text:
        fixes = [
            "Return CPU tensors from the dataset and the collator, and move them in the loop.",
            'Or pass `multiprocessing_context="spawn"` or `num_workers=0` to the DataLoader.',
        ]
    return Explanation("fork-after-cuda", "used CUDA in a forked child.", evidence, fixes)


def architecture(case: Case) -> Explanation | None:
    cuda = case.note(CudaFacts)
    if cuda is None or cuda.capability is None or not case.reads_as("arch-unsupported"):
        return None
    assert case.known is not None
    built = f"torch {cuda.torch} has kernels for {', '.join(cuda.architectures) or 'no GPU'}"
    what_happened = f"ran code that a GPU of compute capability {cuda.capability} does not support."
    return Explanation(
        "arch-unsupported", what_happened, [built], case.known.fixes, case.known.confidence
    )


def sticky_advice(case: Case) -> tuple[list[str], list[str]]:
    """The evidence and the first fix, if the error has ruined the rank's CUDA context."""
    cuda = case.note(CudaFacts)
    if case.error is None and "consider passing CUDA_LAUNCH_BLOCKING=1" in case.output:
        # torch aborts when it frees pinned memory after such an error.
        return [_RUNS_AHEAD], [_blocking_restart(case)]
    if cuda is None or not cuda.sticky:
        return [], []
    ruined = f"The error is sticky: rank {case.rank.rank} cannot use CUDA until it is restarted"
    if cuda.blocking:
        return [f"{ruined}. CUDA_LAUNCH_BLOCKING is on, so the line is exact"], []
    return [f"{ruined}. {_RUNS_AHEAD}"], [_blocking_restart(case)]


def _blocking_restart(case: Case) -> str:
    if not case.state.abilities.owns_ranks:
        return "Run the job again with CUDA_LAUNCH_BLOCKING=1 to find the exact line."
    if case.stage in STAGES:
        stage, then = f" {case.stage}", ""
    else:
        stage, then = "", ", then `%dist_continue`"
    return f"`%dist_restart{stage} --env CUDA_LAUNCH_BLOCKING=1`{then} finds the exact line."
