"""Reads the figures of an out-of-memory verdict as a user would."""

import re

from nbdist.launching import parse_size

SIZE = r"([\d.]+ (?:[KMG]iB|B)\b)"


def adds_up(text):
    """Whether what was free and what was held make the whole, and leave too little for the rest."""
    sizes = re.findall(SIZE, text)
    wanted, free, whole, *held = map(parse_size, sizes)
    rounding = 0.05 * 2**30 * sum("GiB" in size for size in sizes[1:]) + 2**20 * len(sizes)
    return free < wanted and abs(free + sum(held) - whole) <= rounding
