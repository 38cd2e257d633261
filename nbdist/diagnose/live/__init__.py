"""The rules for a live run. They are pure functions of its `RunState`."""

from nbdist.diagnose.live.judge import Judge, describe_waits, interrupted, verdict_so_far

# Causes that may come from ranks drawing different hash seeds, which forked ranks would share.
DISAGREEMENTS = frozenset(
    {"collective-mismatch", "model-mismatch-across-ranks", "replicas-diverged"}
)

__all__ = ["DISAGREEMENTS", "Judge", "describe_waits", "interrupted", "verdict_so_far"]
