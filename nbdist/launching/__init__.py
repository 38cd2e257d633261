"""From a pasted command to each rank's arguments and environment."""

from nbdist.launching.environment import plan_ranks, shared_environment
from nbdist.launching.resolution import resolve
from nbdist.launching.shell_words import parse_size, split_line
from nbdist.launching.spec import LaunchOptions, LaunchRefused, LaunchSpec

__all__ = [
    "LaunchOptions",
    "LaunchRefused",
    "LaunchSpec",
    "parse_size",
    "plan_ranks",
    "resolve",
    "shared_environment",
    "split_line",
]
