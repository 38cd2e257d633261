"""Measures how far the data of ranks or of workers overlaps, beyond padding and chance."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import or_

from nbdist.diagnose.live.silent.epochs import Drawn, epochs_of, first_of, is_prepared, sharders
from nbdist.protocol.loaders import Epoch, stride_for
from nbdist.state import RunState

LEAST_SHARE = 0.1  # of the draws
LEAST_ROWS = 4  # for each rank or worker
MOST_PADDING = 0.5  # of the dataset


def rows_drawn_twice(parts: Drawn) -> str | None:
    """Says how many, if the ranks hold one dataset and do not sample with replacement."""
    epochs, dataset = list(parts.values()), first_of(parts).loader.dataset
    if dataset is None or not _hold_one_dataset(epochs) or _repeats_on_purpose(epochs):
        return None
    complete = all(epoch.complete for epoch in epochs)
    if not complete and not sharders(epochs[0].loader):
        return None  # ranks may sample independently from more data than they will ever see
    masks = [int.from_bytes(epoch.sampled, "little") for epoch in epochs]
    draws, covered = sum(mask.bit_count() for mask in masks), reduce(or_, masks).bit_count()
    stride, rows = stride_for(dataset.size), sum(epoch.rows for epoch in epochs)
    excess = draws - covered
    if (padding := rows - dataset.length) < MOST_PADDING * dataset.length:
        excess -= max(0, padding) // stride
    if excess < max(LEAST_SHARE * draws, LEAST_ROWS * len(epochs)):
        return None
    about = "about " if stride > 1 else ""
    reached = round(rows * covered / draws)
    said = f"the ranks drew {rows:,} rows, of which only {about}{reached:,} are distinct"
    if complete and reached < dataset.length:
        said += f", and missed {1 - reached / dataset.length:.0%} of the dataset"
    return said


def _hold_one_dataset(epochs: list[Epoch]) -> bool:
    """Without a sampler that shards, each rank may well have loaded its own."""
    datasets = [epoch.loader.dataset for epoch in epochs if epoch.loader.dataset]
    if len({(dataset.size, dataset.contents) for dataset in datasets}) > 1:
        return False
    return datasets[0].readable or bool(sharders(epochs[0].loader))


def _repeats_on_purpose(epochs: list[Epoch]) -> bool:
    """A rank draws a row twice, or neighbouring ranks get copies of it in the same step."""
    if any(epoch.repeated for epoch in epochs):
        return True
    heads = [epoch.head for epoch in epochs]
    if list(heads[0]) == sorted(heads[0]):
        return False
    copies = sum(
        row in other[max(0, place - 1) : place + 2]
        for head, other in pairwise(heads)
        for place, row in enumerate(head)
    )
    return 3 * copies >= sum(map(len, heads[:-1]))


def repeated_by_workers(epoch: Epoch) -> bool:
    for worker, other in pairwise(epoch.workers):
        pairs = list(zip(worker.batches, other.batches, strict=False))
        if len(set(pairs)) > 1 and all(one == two for one, two in pairs):
            return True
    return epoch.complete and _share_samples([worker.rows for worker in epoch.workers])


def deals_out_repeats(state: RunState) -> bool:
    """accelerate gives each rank one worker's batch, so the ranks' batches are equal too."""
    epochs = map(first_of, epochs_of(state))
    return any(is_prepared(epoch.loader) and repeated_by_workers(epoch) for epoch in epochs)


def repeated_by_ranks(parts: Drawn) -> bool:
    """An endless stream may be sampled independently by each rank."""
    streams = [[row for worker in e.workers for row in worker.rows] for e in parts.values()]
    return all(epoch.complete for epoch in parts.values()) and _share_samples(streams)


def _share_samples(streams: Sequence[Sequence[int]]) -> bool:
    """Samples that are equal by chance are so within one stream too."""
    each = sum(len(set(stream)) for stream in streams)
    within = sum(map(len, streams)) - each
    across = each - len({row for stream in streams for row in stream})
    least = max(2 * LEAST_SHARE * each, len(streams) * (LEAST_ROWS + 10 * within))
    return len(streams) > 1 and across >= least
