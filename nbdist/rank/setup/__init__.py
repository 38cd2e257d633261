"""What rank 0 tells of the run's code and settings, for recordings and diffs."""

from nbdist.rank.setup.settings import SettingsReporter
from nbdist.rank.setup.sources import SourceReporter

__all__ = ["SettingsReporter", "SourceReporter"]
