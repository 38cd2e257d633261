"""Ranks and DataLoader workers that ended without an exception."""

import re
import signal
from collections.abc import Sequence

from nbdist.common.units import size
from nbdist.common.wording import at, signal_name
from nbdist.diagnose.live.failures.case import Case, Explanation, chain, recognised, text_of
from nbdist.diagnose.live.watchdog import may_be_watchdogs_doing
from nbdist.protocol.evidence import AboutToExit, WorkerDeath
from nbdist.protocol.records import Frame, innermost_user_frame
from nbdist.protocol.verdict import Confidence

STACK_DEPTH = 8
NEARLY_NO_MEMORY = 0.03  # of the host's

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_WORKER_SIGNAL = re.compile(r"is killed by signal: ([\w -]+)")
_WORKER_CRASHES = ("Segmentation fault", "Abort", "Floating", "Illegal instruction")
_FIND_THE_SENDER = (
    "Find what sent it: a scheduler's limit, a container's memory limit, or a person. "
    "`dmesg -T` and the scheduler's log show most of these."
)


def hard_death(case: Case) -> Explanation | None:
    ended = case.rank.exit
    if case.error is not None or ended is None:
        return None
    said = next((note for note in case.rank.noted(AboutToExit)[-1:] if note.how[:3] == "os."), None)
    if ended.code >= 0:
        return _exit(case, ended.code, said)
    name = signal_name(-ended.code)
    stack = []
    if ended.stacks:
        stack = _stack_lines(ended.stacks[0].frames)
    if -ended.code in _CRASHES:
        return _crash(case, name, stack)
    if said is not None:
        what_happened = f"sent {name} to its own process{at(said.where)}."
        fixes = [f"Find out why the script reaches the os.kill{at(said.where)}."]
        return Explanation(
            "external-signal", what_happened, stack, fixes, where=said.where, kind=name
        )
    if name == "SIGKILL":
        return _killed(case, ended.oom_kill)
    if name == "SIGXFSZ":
        fixes = ["Raise the limit on a file's size (`ulimit -f`), or write smaller files."]
        return Explanation("disk-full", f"died of {name}{at(case.where)}.", stack, fixes)
    what_happened = f"died of {name}{at(case.where)}."
    return Explanation("external-signal", what_happened, stack, [_FIND_THE_SENDER], kind=name)


def _exit(case: Case, code: int, said: AboutToExit | None) -> Explanation:
    last = [f"Its last output: {line}" for line in case.output.strip().splitlines()[-1:]]
    if said is not None:
        what_happened = f"called os._exit({code}){at(said.where)}."
        fixes = ["Fix what led to that call. Raising an exception instead keeps the traceback."]
        return Explanation(
            "user-error", what_happened, last, fixes, where=said.where, kind=said.where
        )
    what_happened = f"exited with status {code} from native code."
    if known := recognised(case.output):
        return Explanation(
            known.cause, what_happened, [f"It printed: {known.words}"], known.fixes, "likely"
        )
    return Explanation("native-crash", what_happened, last, confidence="likely", kind=code)


def _crash(case: Case, name: str, stack: list[str]) -> Explanation:
    what_happened = f"died of {name}{at(case.where)}."
    known = recognised(case.output)
    if known is not None and known.cause != "native-crash" and name == "SIGABRT":
        evidence = [f"It printed: {known.words}", *stack]
        return Explanation(known.cause, what_happened, evidence, known.fixes, "likely")
    if may_be_watchdogs_doing(case.state, case.rank):
        evidence = ["torch's NCCL watchdog aborts a rank after an error of CUDA's or NCCL's"]
        fixes = [
            "The job's own output has the reason: give it to `%dist_explain`.",
            "Or run the job with TORCH_NCCL_RETHROW_CUDA_ERRORS=0, so that a CUDA error such as "
            "a device-side assert reaches Python.",
        ]
        return Explanation("native-crash", what_happened, [*evidence, *stack], fixes, "likely")
    if stack and case.rank.exit:
        files = [frame.file for frame in case.rank.exit.stacks[0].frames]
    else:
        files = [""]
    bypassed = "/torch/nn/" in files[-1] and not any("/fsdp/" in file for file in files)
    if name == "SIGSEGV" and case.sharded and bypassed:
        evidence = [*stack, "A layer ran outside the wrapper's forward, where its weight is freed"]
        return Explanation("sharded-param-access", what_happened, evidence, confidence="likely")
    tight = next((w for w in case.state.warnings if w.cause == "shm-exhausted"), None)
    if name == "SIGBUS" and tight is not None:
        return Explanation("shm-exhausted", what_happened, stack, confidence="likely")
    fixes = [
        f"Check the native call{at(case.where)}: its arguments, and that its library was built "
        "for this torch. `%dist_restart`, then `%dist_step` to the stage before, shows its inputs."
    ]
    return Explanation("native-crash", what_happened, stack, fixes, kind=name)


def _killed(case: Case, oom_kill: str | None) -> Explanation:
    node = case.state.nodes.get(case.rank.node)
    sample, held = node and node.sample, case.rank.resident
    evidence = []
    if held:
        evidence = [f"It last held {size(held)} of host memory"]
    if case.where:
        seen = f"; it was last seen{at(case.where)}."
    else:
        seen = "."
    if oom_kill is not None:
        what_happened = f"was killed by the kernel's OOM killer{seen}"
        return Explanation("host-oom", what_happened, [f"SIGKILL, and {oom_kill}", *evidence])
    if sample and sample.host_available < NEARLY_NO_MEMORY * sample.host_total:
        evidence.append(f"{size(sample.host_available)} of {size(sample.host_total)} was free")
        what_happened = f"died of SIGKILL while the host was short of memory{seen}"
        return Explanation("host-oom", what_happened, evidence, confidence="likely")
    evidence.append("Nothing shows that the kernel's OOM killer acted")
    what_happened = f"died of SIGKILL{seen}"
    return Explanation(
        "external-signal", what_happened, evidence, [_FIND_THE_SENDER], "likely", kind="kill"
    )


def worker_death(case: Case) -> Explanation | None:
    note = case.note(WorkerDeath)
    if note is None or case.reads_as("shm-exhausted"):
        return None
    reports = " ".join([note.report, *map(text_of, chain(case.error))])
    how = next(iter(_WORKER_SIGNAL.findall(reports)), "")
    frames = note.stack.frames if note.stack else ()
    where, stack = innermost_user_frame(frames), _stack_lines(frames)
    what_happened = f"lost a DataLoader worker{at(where)} ({how or 'it exited'})."
    fixes = ["Run with num_workers=0, so that the same code fails in the rank itself."]
    if note.oom_kill:
        evidence = ["The kernel's count of OOM kills has risen since the rank started"]
        fixes = ["Lower num_workers and prefetch_factor: each worker has its own copy of the data."]
        return Explanation("host-oom", what_happened, evidence, fixes, "likely")
    if how == "Bus error":
        return Explanation("shm-exhausted", what_happened, stack, confidence="likely", where=where)
    if how.startswith(_WORKER_CRASHES):
        return Explanation("native-crash", what_happened, stack, fixes, where=where, kind="worker")
    if how:
        evidence = [*stack, "Nothing shows that the kernel's OOM killer acted"]
        return Explanation(
            "external-signal", what_happened, evidence, [_FIND_THE_SENDER], where=where
        )
    confidence: Confidence = "proven" if where else "likely"
    return Explanation(
        "user-error", what_happened, stack, fixes, confidence, where=where, kind=where
    )


def _stack_lines(frames: Sequence[Frame]) -> list[str]:
    """The innermost frame, and the user's that led to it."""
    shown = [frame for frame in frames[:-1] if frame.user][-STACK_DEPTH:] + list(frames[-1:])
    return [f"Stack: {frame} in {frame.function}: `{frame.code}`" for frame in shown]
