"""Runs a command as it is, and takes over where its ranks begin."""

from nbdist.node.job.node import JobNode

__all__ = ["JobNode"]
