"""Watches what the script does with files: the order of its accesses, its loads and its saves."""

from nbdist.rank.files.accesses import FileWatch
from nbdist.rank.files.loads import LoadWatch
from nbdist.rank.files.saves import SaveWatch

__all__ = ["FileWatch", "LoadWatch", "SaveWatch"]
