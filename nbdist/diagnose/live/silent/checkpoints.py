"""Loads that missed, memory that was never initialised, and saves that are not whole."""

import re
from collections.abc import Iterator

from nbdist.common.weight_names import added_parts, series_of
from nbdist.common.wording import at, counted, name_ranks, ranks_that, some_names
from nbdist.diagnose.live.findings import finding, first_notes
from nbdist.protocol.files import LoadedAlone, LoadMissed, NeverInitialised, ShardsSaved
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState

_FULL_STATE_DICT = (
    "Gather the full state dict on every rank, outside any `if` on the rank, and save that from "
    "rank 0: {}. Or save every rank's shard with torch.distributed.checkpoint.save."
)
_OPTIONS = "(model{}, options=StateDictOptions(full_state_dict=True))"
_GATHER_FROM_ZERO = (
    "Gather the full state dict from the shards on every rank: set "
    "stage3_gather_16bit_weights_on_model_save, and call engine.save_16bit_model() or save "
    "accelerator.get_state_dict(model). Or save inside deepspeed.zero.GatheredParameters(...), "
    "which all ranks must enter."
)


def load_verdicts(state: RunState) -> Iterator[Verdict | None]:
    if missed := first_notes(state, LoadMissed):
        yield _missed_load(state, missed)
    if unwritten := first_notes(state, NeverInitialised):
        yield _never_initialised(state, unwritten)
    yield _loaded_on_some(state)


def loads_and_first_forwards(state: RunState) -> object:
    return [(r.notes[-1] if r.notes else None, len(r.stages)) for r in state.ranks]


def _loaded_on_some(state: RunState) -> Verdict | None:
    notes = first_notes(state, LoadedAlone)
    others = [rank.rank for rank in state.ranks if rank.rank not in notes]
    if not notes or not others or "first_forward" not in state.common_stages:
        return None
    note = next(iter(notes.values()))
    send = "set_model_state_dict with broadcast_from_rank0=True, after sharding"
    if note.scheme == "FSDP":
        send = "FSDP's sync_module_states=True"
    return finding(
        state,
        "suspect",
        "weights-not-loaded",
        others,
        f"only {ranks_that(notes, 'loads', 'load')} the weights{at(note.where)}, so the shards "
        f"of {name_ranks(others)} keep their initial values.",
        evidence=["Unlike DDP, sharding sends no weights, and no collective carried them"],
        fixes=[f"Load the weights on every rank, or send rank 0's with {send}."],
        confidence="likely",
        where=note.where,
        stage="distribute",
    )


def loads_checked(state: RunState) -> Iterator[str]:
    yield "Each load_state_dict and from_pretrained was checked for keys that did not match"
    if "first_forward" in state.common_stages:
        yield "The model's floating-point tensors from to_empty() were checked to be initialised"


def _missed_load(state: RunState, notes: dict[int, LoadMissed]) -> Verdict:
    note = next(iter(notes.values()))
    taken = f"only {note.matched} of the checkpoint's {counted(note.offered, 'key')}"
    if not note.matched:
        taken = f"none of the checkpoint's {counted(note.offered, 'key')}"
    if not note.offered:
        taken = "an empty state dict"
    evidence = [f"Not loaded: {some_names(note.missing)}"]
    if note.unexpected:
        evidence.append(f"In the checkpoint, and not used: {some_names(note.unexpected)}")
    return finding(
        state,
        "suspect",
        "weights-not-loaded",
        list(notes),
        f"{ranks_that(notes, 'loads', 'load')} {taken} into {note.model}{at(note.where)}, so "
        "weights keep the values that they had.",
        evidence=evidence,
        fixes=[_how_to_load(note)],
        confidence="proven" if note.renamed or not note.matched else "likely",
        where=note.where,
        stage=note.position,
    )


def _how_to_load(note: LoadMissed) -> str:
    strictly = "Then load with strict=True, or check the missing keys that the load reports."
    if note.renamed is None and note.nested_under:
        return (
            f'Load the entry that holds the weights, checkpoint["{note.nested_under}"]. {strictly}'
        )
    if note.renamed is None:
        return f"Load the checkpoint that was saved from this model, or rename its keys. {strictly}"
    saved, wanted = note.renamed
    extra, lacking = added_parts(saved, wanted), added_parts(wanted, saved)
    if "base_layer" in lacking:
        how = "Load the weights before adding the adapter, which renames the layers that it wraps"
    elif extra and lacking:
        how = f"Rename the checkpoint's keys, as from `{saved}` to `{wanted}`"
    elif extra:
        how = f"Strip the prefix `{extra}` from the checkpoint's keys, or save the unwrapped model"
        if extra in ("module.", "_orig_mod."):
            how += f", model.{extra.rstrip('.')}"
    else:
        how = (
            f"Add the prefix `{lacking}` to the checkpoint's keys, or load them before the model "
            f"is wrapped, or into model.{lacking.rstrip('.')}"
        )
    return f"{how}. {strictly}"


def _never_initialised(state: RunState, notes: dict[int, NeverInitialised]) -> Verdict:
    note = next(iter(notes.values()))
    names = some_names(note.names, note.count)
    fix = f"Initialise {names} after {note.allocator}{at(note.where)}: "
    if note.allocator == "from_pretrained()":
        fix += (
            "what the checkpoint lacks is set only by the model's _init_weights, so set it there."
        )
    elif note.only_buffers:
        fix += (
            "compute each buffer again, or copy it from before the call. A state dict leaves out "
            "buffers with persistent=False, and reset_parameters() does not set them."
        )
    else:
        fix += "call reset_parameters() or an nn.init function, or load a checkpoint that has them."
    kind = "buffer" if note.only_buffers else "tensor"
    return finding(
        state,
        "suspect",
        "weights-not-loaded",
        list(notes),
        f"{ranks_that(notes, 'runs', 'run')} the model with uninitialised memory in "
        f"{counted(note.count, kind)}.",
        evidence=[f"Allocated by {note.allocator}{at(note.where)}, and never written: {names}"],
        fixes=[fix],
        where=note.where,
        stage=note.position,
    )


def saves_and_progress(state: RunState) -> object:
    """A save is judged once the other ranks have had their turn."""
    return [
        (rank.notes[-1] if rank.notes else None, rank.phase, rank.step // 2) for rank in state.ranks
    ]


def save_verdicts(state: RunState) -> Iterator[Verdict]:
    for ranks, note in incomplete_saves(state):
        summary = f"{ranks_that(ranks, 'saves', 'save')} {what_was_saved(note)}{at(note.where)}."
        yield finding(
            state,
            "suspect",
            "checkpoint-incomplete",
            ranks,
            summary,
            evidence=save_evidence(note),
            fixes=[how_to_save(note)],
            where=note.where,
            stage=note.position,
        )


def saves_checked(state: RunState) -> Iterator[str]:
    yield "Each line's first saves with torch.save or safetensors were checked for shards"


def incomplete_saves(state: RunState) -> Iterator[tuple[list[int], ShardsSaved]]:
    """Each with the ranks that wrote the file."""
    saves = [(rank, note) for rank in state.ranks for note in rank.noted(ShardsSaved)]
    judged: set[str] = set()
    for rank, note in saves:
        if _series(note) in judged:
            continue
        judged.add(_series(note))
        alike = [(peer, other) for peer, other in saves if _belong_together(note, other)]
        files = {(peer.node, other.path) for peer, other in alike}
        if note.scheme and len(files) >= note.parts:
            continue
        writers = sorted({peer.rank for peer, other in alike if other.path == note.path})
        others = [peer for peer in state.ranks if all(peer is not saver for saver, _ in alike)]
        if not note.scheme and len(writers) == 1 and _names_rank(note, rank):
            continue  # the rank that got the full state dict has saved it to its own file
        alone = not note.scheme or len(files) < len(alike)
        alone = alone or (note.guarded and not _names_rank(note, rank))
        if alone or all(_is_past(peer, note) for peer in others):
            yield writers, note


def _series(note: ShardsSaved) -> str:
    return f"{note.where} {series_of(note.path.rpartition('/')[2])}"


def _belong_together(note: ShardsSaved, other: ShardsSaved) -> bool:
    if note.where == other.where and note.direct:
        return True
    names = {series_of(save.path.rpartition("/")[2]) for save in (note, other)}
    return len(names) == 1 and (note.where == other.where or note.step == other.step)


def _names_rank(note: ShardsSaved, rank: RankState) -> bool:
    ending = "/".join(note.path.split("/")[-2:])
    return rank.rank in map(int, re.findall(r"\d+", ending))


def _is_past(peer: RankState, note: ShardsSaved) -> bool:
    return peer.step > note.step or peer.phase in ("finished", "failed")


def what_was_saved(note: ShardsSaved) -> str:
    name = note.path.rpartition("/")[2]
    if not note.scheme:
        return f"no data for the weights in `{name}`"
    whose = "the optimizer's state" if note.of_optimizer else "the weights"
    return f"only one rank's shard of {whose} in `{name}`"


def save_evidence(note: ShardsSaved) -> list[str]:
    evidence = [note.example]
    if note.total:
        evidence.append(f"Not whole: {note.count} of the {note.total} tensors in {note.path}")
    if note.scheme:
        evidence.append(f"{note.scheme} splits them between ranks, and no other file has the rest")
    return evidence


def how_to_save(note: ShardsSaved) -> str:
    if note.scheme == "The pipeline":
        return (
            "Each rank holds only its stage's shard of the model: save on every rank, to a file of "
            "its own or with torch.distributed.checkpoint.save, or gather a full state dict first."
        )
    if note.scheme == "ZeRO":
        return "Call engine.save_checkpoint() on every rank, which saves each rank's shard."
    if note.scheme == "ZeRO-3":
        return _GATHER_FROM_ZERO
    if note.of_optimizer:
        return _FULL_STATE_DICT.format("get_optimizer_state_dict" + _OPTIONS.format(", optimizer"))
    if note.scheme:
        return _FULL_STATE_DICT.format("get_model_state_dict" + _OPTIONS.format(""))
    return (
        "Save a full state dict that has the weights: check any filter on its keys, save on the "
        "rank that it was gathered to, and clone gathered tensors before they are sharded again."
    )
