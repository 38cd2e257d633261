"""Makes one record for each optimizer step. It issues no collective and never waits for a GPU."""

from nbdist.rank.steps.recorder import StepRecorder

__all__ = ["StepRecorder"]
