"""Memory over time, in bounded space."""

from typing import NamedTuple

MAX_POINTS = 1200


class Point(NamedTuple):
    time: float  # seconds since the launch
    used: dict[int, int]  # bytes by rank


class Mark(NamedTuple):
    time: float
    stage: str


class MemoryHistory:
    """When it is full, adjacent samples merge into their maximum, so that peaks are kept."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.marks: list[Mark] = []
        self.thinned = 0  # how often the points were rewritten; between those, they only grow
        self.of_tensors = False  # until some rank counts them, the points are host memory

    def switch_to_tensors(self) -> None:
        """One plot never mixes the two measures."""
        self.of_tensors, self.points = True, []
        self.thinned += 1

    def mark(self, stage: str, occurrence: int, now: float) -> bool:
        """A mark is where the last rank has ended its stage, so all of the stage lies before it.

        Returns whether this rank is the first. `occurrence` counts from 1.
        """
        same = [index for index, mark in enumerate(self.marks) if mark.stage == stage]
        if len(same) < occurrence:
            self.marks.append(Mark(now, stage))
            return True
        moved = same[occurrence - 1]
        self.marks[moved:] = [Mark(now, mark.stage) for mark in self.marks[moved:]]
        return False

    def add(self, point: Point) -> None:
        self.points.append(point)
        if len(self.points) > MAX_POINTS:
            self._thin()

    def _thin(self) -> None:
        width = (self.points[-1].time - self.points[0].time) / (MAX_POINTS // 2) or 1.0
        merged = self.points[:1]
        for point in self.points[1:]:
            last = merged[-1]
            if point.time - last.time >= width:
                merged.append(point)
            else:
                peaks = {rank: max(n, last.used.get(rank, 0)) for rank, n in point.used.items()}
                merged[-1] = Point(last.time, last.used | peaks)
        self.points = merged
        self.thinned += 1
