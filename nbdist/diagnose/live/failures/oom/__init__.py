"""The verdict on a rank that ran out of memory: what it asked for, and who held the rest."""

from nbdist.diagnose.live.failures.oom.rule import facts_on, out_of_memory

__all__ = ["facts_on", "out_of_memory"]
