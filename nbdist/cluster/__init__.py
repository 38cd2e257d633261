"""The kernel's side of a run."""

from nbdist.cluster.core import ClusterCore
from nbdist.cluster.live import LiveCore

__all__ = ["ClusterCore", "LiveCore"]
