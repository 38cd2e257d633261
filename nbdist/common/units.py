"""Sizes and times."""


def size(count: float, *, signed: bool = False) -> str:
    """Write bytes as `14.1 GiB`."""
    if count < 0:
        sign = "-"
    elif signed:
        sign = "+"
    else:
        sign = ""
    amount = float(abs(count))
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if amount < 1024 or unit == "TiB":
            break
        amount /= 1024
    if unit == "B" or amount >= 100:
        decimals = 0
    else:
        decimals = 1
    return f"{sign}{amount:.{decimals}f} {unit}"


def milliseconds(seconds: float) -> str:
    """Write a step's time, as `0.4 ms`, `85 ms` or `2.5 s`."""
    if seconds >= 1:
        return duration(seconds)
    if seconds < 0.01:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds * 1000:.0f} ms"


def duration(seconds: float) -> str:
    """Write `0.3 s`, `40 s`, `12 min` or `2.5 h`."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
