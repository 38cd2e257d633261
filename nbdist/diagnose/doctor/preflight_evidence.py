"""What the warnings from a launch add to its verdict, once the run has broken."""

import msgspec

from nbdist.diagnose.causes import CAUSES
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def with_warnings(verdict: Verdict | None, state: RunState) -> Verdict | None:
    if verdict is None or verdict.outcome not in ("failed", "hung") or not state.warnings:
        return verdict
    for warning in state.warnings:
        if _is_the_deeper_cause(warning, verdict, state):
            verdict = msgspec.structs.replace(
                verdict,
                cause=warning.cause,
                confidence="likely",
                summary=warning.summary,
                evidence=[verdict.summary, *verdict.evidence],
                fixes=warning.fixes,
            )
    evidence = list(verdict.evidence)
    for warning in state.warnings:
        if warning.cause == verdict.cause:
            lines = warning.evidence
        else:
            lines = [warning.summary]
        evidence += [f"At launch: {line}" for line in lines]
    return msgspec.structs.replace(verdict, evidence=evidence)


def _is_the_deeper_cause(warning: Verdict, verdict: Verdict, state: RunState) -> bool:
    """With no usable GPU, a run complains of something else: bf16, or NCCL."""
    without_gpus = warning.cause == "driver-unavailable" or (
        warning.cause == "no-gpu-visible" and state.device == "cpu"
    )
    return without_gpus and verdict.cause in CAUSES[str(warning.cause)].explains
