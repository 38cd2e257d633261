"""All ranks' stacks as one tree, which forks where the ranks part ways."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nbdist.common.wording import name_ranks
from nbdist.protocol.records import Frame, Stack

Frames = Mapping[int, tuple[Frame, ...]]


def stacks_text(stacks: Mapping[int, Sequence[Stack]]) -> str:
    """Threads other than the first are shown only while they are in the user's code."""
    threads: dict[str, dict[int, tuple[Frame, ...]]] = defaultdict(dict)
    for rank, own in stacks.items():
        for index, stack in enumerate(own):
            if stack.frames and (index == 0 or any(frame.user for frame in stack.frames)):
                threads[stack.thread][rank] = _abridged(stack.frames)
    lines = []
    for thread, frames in threads.items():
        lines += [f"{thread}, {name_ranks(frames)}", *_tree(frames, "")]
    if absent := stacks.keys() - {rank for frames in threads.values() for rank in frames}:
        lines.append(f"No stack on {name_ranks(absent)}: not in the script, or not answering.")
    return "\n".join(lines)


def _abridged(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Of each stretch of library frames, keep where it was entered and where it ends."""
    edges = [True, *(frame.user for frame in frames), True]
    return tuple(frame for index, frame in enumerate(frames) if any(edges[index : index + 3]))


def _tree(frames: Frames, indent: str) -> Iterator[str]:
    while len(branches := _by_first_frame(frames)) == 1:
        (frame,) = branches
        if frame is None:
            return
        yield f"{indent}  {_line(frame)}"
        frames = {rank: rest[1:] for rank, rest in frames.items()}
    for index, (frame, branch) in enumerate(branches.items()):
        last = index == len(branches) - 1
        label = name_ranks(branch)
        if not frame:
            label += ", in the line above"
        if last:
            connector, margin = "└", " "
        else:
            connector, margin = "├", "│"
        yield f"{indent}  {connector}─ {label}"
        yield from _tree(branch, f"{indent}  {margin}")


def _by_first_frame(frames: Frames) -> dict[Frame | None, dict[int, tuple[Frame, ...]]]:
    branches: dict[Frame | None, dict[int, tuple[Frame, ...]]] = defaultdict(dict)
    for rank in sorted(frames):
        first = next(iter(frames[rank]), None)
        branches[first][rank] = frames[rank]
    return branches


def _line(frame: Frame) -> str:
    if frame.user and frame.code:
        return f"{frame} in {frame.function}:  {frame.code}"
    if frame.user:
        return f"{frame} in {frame.function}"
    return f"({frame.file.rpartition('-packages/')[2]}:{frame.line} in {frame.function})"
