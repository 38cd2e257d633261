"""Keeps a rerun from changing the user's files."""

from nbdist.node.sandbox.levels import Sandbox

__all__ = ["Sandbox"]
