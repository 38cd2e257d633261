"""The verdict on data coverage, with the rows that no rank draws and those that several draw."""

from collections.abc import Iterator

from nbdist.common.wording import at, counted, name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.batch_order import repeated_order
from nbdist.diagnose.live.silent.epochs import (
    Drawn,
    Fault,
    distinct,
    epochs_of,
    first_of,
    is_prepared,
    line_of,
    shard_count,
    sharders,
)
from nbdist.diagnose.live.silent.ineffective_training import duplicates_verdict, lone_verdict
from nbdist.diagnose.live.silent.overlap import (
    repeated_by_ranks,
    repeated_by_workers,
    rows_drawn_twice,
)
from nbdist.diagnose.live.silent.replicas import first_steps_reports, is_a_sweep, is_one_job
from nbdist.diagnose.live.silent.shared_batches import splits_the_model
from nbdist.protocol.loaders import ACCELERATE, SUBSET, Loader, Sampler
from nbdist.protocol.records import Frame
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def coverage_verdicts(state: RunState) -> Iterator[Verdict]:
    """Ranks that draw the very same batches are left to the rule of `duplicate-data`."""
    reports = first_steps_reports(state)
    if not reports or not is_one_job(state) or is_a_sweep(reports):
        return
    if lone_verdict(state, reports) or duplicates_verdict(state, reports):
        return
    splits_model = any(report.shares_batch for report in reports.values())
    splits_model = splits_model or splits_the_model(state, reports[min(reports)])
    for drawn, fault in _faults(state, splits_model):
        if fault is not None:
            yield finding(
                state,
                "suspect",
                "data-coverage",
                range(len(state.ranks)) if is_prepared(first_of(drawn).loader) else sorted(drawn),
                fault.summary,
                evidence=_evidence(drawn),
                fixes=[fault.fix],
                confidence=fault.confidence,
                where=fault.where,
                stage="training",
            )
            return


def coverage_reads(state: RunState) -> object:
    """Steps tell that no note is on its way, and that `cycle` has begun to replay."""
    return [(r.notes[-1] if r.notes else None, r.phase, r.step.bit_length()) for r in state.ranks]


def coverage_checked(state: RunState) -> list[str]:
    if is_a_sweep(first_steps_reports(state)):
        return []
    epochs = {first_of(drawn).loader.where: first_of(drawn) for drawn in epochs_of(state)}
    sentences = []
    for where, last in epochs.items():
        span = f"through epoch {last.number}"
        if not last.complete:
            span = f"up to batch {last.batches:,} of epoch {last.number}"
        if not last.head:
            what = "could not be checked, since its rows have no numbers and cannot be read"
        elif last.loader.dataset is None:
            what = f"was checked {span}, by the first batches of each epoch"
        else:
            what = f"was checked {span}"
        sentences.append(f"The coverage of the data in the DataLoader{at(where)} {what}")
    if not sentences and any(rank.step for rank in state.ranks):
        return [
            "Not checked: the coverage of the data, since no DataLoader was seen to feed training"
        ]
    return sentences


def _faults(state: RunState, splits_model: bool) -> Iterator[tuple[Drawn, Fault | None]]:
    """`splits_model`: some ranks are no replicas, and may throw away what their loader yields."""
    epochs = [drawn for drawn in epochs_of(state) if all(e.head for e in drawn.values())]
    for drawn in epochs:
        yield drawn, _too_many_shards(drawn)
        yield drawn, _overlap(drawn, splits_model)
        yield drawn, _ordered_differently(drawn)
        yield drawn, _shard_of_a_shard(drawn)
        yield drawn, _repeated_stream(drawn, splits_model)
    for drawn in epochs:
        own = [other for other in epochs if _made_at(other) == _made_at(drawn)]
        if drawn is own[0]:
            yield drawn, repeated_order(state, own)


def _made_at(drawn: Drawn) -> Frame | None:
    return first_of(drawn).loader.where


def _evidence(drawn: Drawn) -> list[str]:
    first = first_of(drawn)
    chain = ", around ".join(map(_describe, first.loader.samplers))
    evidence = [f"The DataLoader{at(first.loader.where)} draws with {chain}"]
    if (dataset := first.loader.dataset) is not None:
        evidence += [
            f"rank {rank} drew {epoch.rows:,} of {dataset.length:,} rows in epoch {epoch.number}, "
            f"first {', '.join(map(str, epoch.head[:5]))}"
            for rank, epoch in list(drawn.items())[:4]
        ]
    return evidence


def _describe(sampler: Sampler) -> str:
    if (sampler.shards or 1) > 1:
        return f"{sampler.name} (1 part of {sampler.shards})"
    return sampler.name


# Rows that are left out


def _too_many_shards(drawn: Drawn) -> Fault | None:
    """The samplers cut the data into more parts than the ranks draw."""
    loader, parts = first_of(drawn).loader, len(distinct(drawn))
    shards = shard_count(loader)
    if shards <= parts or not _yields_a_shard(drawn):
        return None
    lost = f"so {1 - parts / shards:.0%} of the data is left out of every epoch"
    outermost, innermost = sharders(loader)[0], sharders(loader)[-1]
    where = line_of(innermost, loader)
    if is_prepared(loader):
        outermost = Sampler(ACCELERATE)
    if outermost.name == innermost.name == ACCELERATE:
        return None  # it was given the number of replicas, and deals out the rest
    if outermost is not innermost:
        return Fault(
            f"The data is sharded twice, by the {innermost.name}{at(where)} and then by "
            f"{outermost.name}, {lost}.",
            _shard_once(f"the sharding in the {innermost.name}{at(where)}", outermost, loader),
            where,
        )
    return Fault(
        f"The {innermost.name}{at(where)} cuts the data into {shards} parts, and "
        f"{name_ranks(drawn)} draw only {parts} of them, {lost}.",
        f"Give the {innermost.name}{at(where)} the number of data-parallel replicas as "
        f"`num_replicas`, and each replica its own `rank` below that. Without tensor or pipeline "
        "parallelism, leave both out.",
        where,
    )


def _yields_a_shard(drawn: Drawn) -> bool:
    """Whether the loader does what its samplers say."""
    loader = first_of(drawn).loader
    if loader.dataset is None:
        return is_prepared(loader)  # its length is unknown, and it may count workers as shards
    share = loader.dataset.length / shard_count(loader)
    if all(epoch.complete for epoch in drawn.values()):
        return all(e.rows <= 1.1 * share + e.rows / e.batches for e in drawn.values())
    return all(sampler.library for sampler in sharders(loader))


def _shard_of_a_shard(drawn: Drawn) -> Fault | None:
    """The script gives each rank a part of the data, and a library takes a part of that."""
    loader = first_of(drawn).loader
    library = next((s for s in loader.samplers if s.name == ACCELERATE), None)
    library = library or next((s for s in sharders(loader) if s.library), None)
    if library is None or loader.rank_slice is None or not _is_sliced(drawn):
        return None
    return Fault(
        f"The data is sharded twice: each rank takes its own part at {loader.rank_slice}, and "
        f"{library.name} keeps only a share of that, so the rest is left out of every epoch.",
        _shard_once(f"the slicing by rank at {loader.rank_slice}", library, loader),
        loader.rank_slice,
        "likely",
    )


def _is_sliced(drawn: Drawn) -> bool:
    """Whether the line that slices by rank has had an effect."""
    first = first_of(drawn)
    loader, dataset = first.loader, first.loader.dataset
    if dataset is None:
        own = [sampler for sampler in loader.samplers if not sampler.library]
        return bool(own) and all(sampler.shards != 1 for sampler in own)
    if len({epoch.loader.dataset for epoch in drawn.values()}) > 1:
        return True
    drawn_in_all = sum(epoch.rows for epoch in distinct(drawn).values())
    return first.complete and drawn_in_all <= 0.6 * dataset.length and not _draws_at_random(loader)


def _shard_once(inner: str, outer: Sampler, loader: Loader) -> str:
    fix = f"Shard the data only once: remove {inner}, since {outer.name} already gives each rank "
    if outer.name == ACCELERATE and loader.dataset is not None:
        return f"{fix}its part. Give it, or Trainer, a plain DataLoader with `shuffle=True`."
    return f"{fix}its part."


# Rows that are drawn more than once


def _overlap(drawn: Drawn, splits_model: bool) -> Fault | None:
    parts, loader = distinct(drawn), first_of(drawn).loader
    if len(parts) < 2 or loader.dataset is None or _draws_at_random(loader):
        return None
    if splits_model and not sharders(loader):
        return None
    twice = rows_drawn_twice(parts)
    summary = f"The shards of {name_ranks(drawn)} overlap"
    if twice is not None:
        summary = f"In epoch {first_of(drawn).number}, {twice}"
    if fault := _shuffled_differently(parts, summary, seen=twice is not None):
        return fault
    if twice is None:
        return None
    if len({epoch.loader.dataset for epoch in parts.values()}) > 1:
        split = next((s.where for s in loader.samplers if s.name == SUBSET), None)
        return Fault(
            f"{summary}: the ranks hold different Subsets of one dataset.",
            "Split the dataset in the same way on every rank: give `random_split`, or the shuffle "
            "that picks the indices, a generator with the same seed. Then shard it once.",
            loader.rank_slice or split or loader.where,
        )
    if all(epoch.rows > 0.9 * loader.dataset.length for epoch in parts.values()):
        return Fault(
            f"{summary}: each rank goes through the whole dataset, in an order of its own.",
            f"Give the DataLoader{at(loader.where)} `sampler=DistributedSampler(dataset)` in place "
            "of `shuffle`, and call sampler.set_epoch(epoch) before each epoch.",
            loader.where,
        )
    return Fault(
        f"{summary}.",
        "Shuffle with the same seed on every rank, such as `seed + epoch`, and then take "
        "`indices[rank::world_size]`; or use a DistributedSampler.",
        loader.rank_slice or loader.where,
    )


def _shuffled_differently(parts: Drawn, summary: str, seen: bool) -> Fault | None:
    """With a library's sampler that is certain to overlap, even before the epoch shows it."""
    loader = first_of(parts).loader
    for alike in zip(*(sharders(epoch.loader) for epoch in parts.values()), strict=False):
        sampler, where = alike[0], line_of(alike[0], loader)
        if not sampler.shuffles or not (seen or sampler.library):
            continue
        because = f"{summary}: the {sampler.name}{at(where)} shuffles"
        if len({other.seed for other in alike}) > 1:
            fix = f"Give the {sampler.name}{at(where)} the same seed on every rank."
            return Fault(f"{because} with another seed on each rank.", fix, where)
        if len({other.epoch for other in alike}) > 1:
            fix = "Call sampler.set_epoch(epoch) on every rank, with the same number."
            return Fault(f"{because} for another epoch on each rank.", fix, first_of(parts).loop)
    return None


def _ordered_differently(drawn: Drawn) -> Fault | None:
    """The ranks' indices are disjoint, but do not mean the same rows."""
    loader = first_of(drawn).loader
    datasets = [epoch.loader.dataset for epoch in drawn.values()]
    orders = {dataset.order for dataset in datasets if dataset and dataset.order}
    if len(orders) < 2 or len({rows for rows, _ in orders}) > 1:
        return None
    if not sharders(loader) or _draws_at_random(loader):
        return None
    return Fault(
        f"{name_ranks(drawn)} hold the same rows in different orders, so the shards that "
        f"{sharders(loader)[0].name} gives them overlap and leave rows out.",
        "Build the dataset in the same order on every rank: sort what comes from a set or a "
        "listing, and shuffle it only with the same seed.",
        line_of(sharders(loader)[0], loader),
    )


def _draws_at_random(loader: Loader) -> bool:
    return any(sampler.repeats for sampler in loader.samplers)


def _repeated_stream(drawn: Drawn, splits_model: bool) -> Fault | None:
    first = first_of(drawn)
    loader = first.loader
    if loader.dataset is not None or _draws_at_random(loader):
        return None
    name = next((s for s in loader.samplers if not s.library), loader.samplers[-1]).name
    if all(repeated_by_workers(epoch) for epoch in drawn.values()):
        return Fault(
            f"The {counted(len(first.workers), 'worker')} of the DataLoader{at(loader.where)} "
            f"yield the same samples, since each iterates over its own copy of {name}.",
            f"Shard by worker too in `{name}.__iter__`: with `info = get_worker_info()`, keep "
            "every `info.num_workers`-th sample, from `info.id` on, and seed any "
            "random samples by `info.id` and the rank. Or pass `num_workers=1`.",
            loader.where,
        )
    if not splits_model and repeated_by_ranks(distinct(drawn)):
        return Fault(
            f"{name_ranks(drawn)} get the same samples from {name}, in different orders.",
            f"Shard `{name}.__iter__` by rank: keep every world_size-th sample, from the rank on. "
            "Shuffle after that, or else with the same seed on every rank.",
            loader.where,
        )
    return None
