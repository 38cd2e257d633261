"""The rank's side of a search: its readings, and trials of a cell that leave no trace."""

from nbdist.rank.trials.observer import TrialObserver

__all__ = ["TrialObserver"]
