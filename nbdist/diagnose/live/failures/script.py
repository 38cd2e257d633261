"""The script's own mistakes, and its calls of things that a library no longer has."""

import re

from nbdist.common.wording import at, counted
from nbdist.diagnose.causes.removals import successor
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.failures.model import follows_from_nan
from nbdist.protocol.evidence import BadUsage, MissingName

# Live objects would have proven these; the words alone also fit an ordinary mistake.
_NEED_PROOF = (
    "index-out-of-range",
    "sharded-param-access",
    "device-map-with-ddp",
    "buffer-modified-in-place",
)
_UNMISTAKABLE = re.compile(r"device-side assert|device_map|[48]-bit|out of range in self")
_KEEP_THEIR_ARGUMENTS = ("torch", "numpy")  # so an unknown one is a slip, unless it is listed
_RETIRED = re.compile(r"is now removed|has been removed|was removed in")
_BATCH_SIZES = re.compile(r"train_batch_size is not equal .* (\d+) != (\d+) \* (\d+) \* (\d+)")


def bad_usage(case: Case) -> Explanation | None:
    note = case.note(BadUsage)
    if note is None:
        return None
    what_happened = f"refused the command line: {note.message}"
    if re.search(r"unrecognized arguments:.*--local-rank", note.message):
        fixes = ["Add `--local-rank` to the script's options, or read LOCAL_RANK and use torchrun."]
        return Explanation("version-mismatch", what_happened, [note.usage], fixes)
    fixes = ["Launch again with arguments that fit the script's usage."]
    return Explanation("user-error", what_happened, [note.usage], fixes, kind=note.message)


def deliberate_stop(case: Case) -> Explanation | None:
    error = case.error
    if error is not None and error.type == "KeyboardInterrupt":
        return Explanation("external-signal", f"got SIGINT{at(case.where)}.")
    if error is None or error.type != "SystemExit" or follows_from_nan(case):
        return None
    if re.fullmatch(r"-?\d+", error.message):
        what_happened = f"exited with status {error.message}{at(case.where)}."
        evidence = [f"Its last output: {line}" for line in case.output.strip().splitlines()[-1:]]
    else:
        what_happened, evidence = f"exited{at(case.where)}, saying: {error.message}", []
    fixes = ["The script stopped itself: fix the condition that leads to this line."]
    return Explanation("user-error", what_happened, evidence, fixes, kind=case.where)


def batch_sizes(case: Case) -> Explanation | None:
    """DeepSpeed's config gives a total that was worked out for another number of ranks."""
    found = _BATCH_SIZES.search(case.text)
    if found is None:
        return None
    total, micro, accumulated, ranks = map(int, found.groups())
    fits = micro * accumulated * ranks
    what_happened = (
        f"gave DeepSpeed a train_batch_size of {total}, but {micro} per rank × {accumulated} "
        f"accumulation steps × {counted(ranks, 'rank')} is {fits}."
    )
    fixes = [f"Set `train_batch_size` to {fits} in DeepSpeed's config, or leave it out."]
    if total % (micro * ranks) == 0:
        needed = total // (micro * ranks)
        fixes.append(f"To keep a batch of {total}, set `gradient_accumulation_steps` to {needed}.")
    return Explanation("user-error", what_happened, fixes=fixes)


def missing_name(case: Case) -> Explanation | None:
    note = case.note(MissingName)
    if note is None:
        return _retired(case)
    if case.known is not None and case.known.cause != "version-mismatch":
        return None
    argument = note.kind == "argument"
    if argument:
        thing = f"{note.owner}({note.name}=...)"
    else:
        thing = f"{note.owner}.{note.name}"
    what_happened = f"used `{thing}`, which {note.library} does not have."
    if note.user is not None and note.kind != "attribute":
        package = note.user.split()[0]
        fixes = [f"Upgrade {package}, or install the versions that it asks for (`pip check`)."]
        return Explanation(
            "version-mismatch", what_happened, [f"The call comes from {note.user}"], fixes
        )
    if instead := successor(note.owner, note.name):
        return Explanation("version-mismatch", what_happened, fixes=[f"Use {instead} instead."])
    guess = []
    if note.similar:
        guess = [f"Did you mean `{note.similar}`?"]
    package = note.library.split()[0]
    if note.similar or note.kind == "attribute" or (argument and package in _KEEP_THEIR_ARGUMENTS):
        return ordinary(case, guess)
    fix = f"Change the call for {note.library}, or install the {package} that the script expects."
    return Explanation("version-mismatch", what_happened, fixes=[fix], confidence="likely")


def _retired(case: Case) -> Explanation | None:
    """Some names stay behind only to say that they have gone."""
    raised_by_library = bool(case.frames) and not case.frames[-1].user
    if not raised_by_library or not _RETIRED.search(case.headline):
        return None
    instead = successor("torch", case.frames[-1].function)
    fixes = []
    if instead:
        fixes = [f"Use {instead} instead."]
    return Explanation("version-mismatch", f"raised {case.headline}", fixes=fixes)


def match_catalogue(case: Case) -> Explanation | None:
    known = case.known
    if known is None:
        return None
    if known.cause == "sharded-param-access":
        plausible = case.sharded
    else:
        plausible = bool(_UNMISTAKABLE.search(case.text))
    if known.cause in _NEED_PROOF and not plausible:
        return None
    return Explanation(known.cause, f"raised {case.headline}", (), known.fixes, "likely")


def ordinary(case: Case, fixes: list[str] | None = None) -> Explanation:
    where, kind = case.where, case.error and case.error.type
    evidence = []
    if where and where.code:
        evidence = [f"{where} is `{where.code}`"]
    fix = f"Fix {where or 'the error'}, then run `%dist_restart`."
    if case.rank.failure is not None and case.rank.where == where:
        fix += f" `%%dist -r {case.rank.rank}` runs in the frame that failed."
    advice = [*(_hints(case) or fixes or []), fix]
    return Explanation(
        "user-error", f"raised {case.headline}", evidence, advice, kind=(kind, where)
    )


def _hints(case: Case) -> list[str]:
    if missing := re.search(r"ModuleNotFoundError: No module named '(\w+)'", case.text):
        return [f"Install the package that provides `{missing[1]}`, or put it on PYTHONPATH."]
    if wrapped := re.search(
        r"'DistributedDataParallel' object has no attribute '(\w+)'", case.text
    ):
        return [f"DDP hides the model's own attributes: write `model.module.{wrapped[1]}`."]
    if "Default process group has not been initialized" in case.text:
        return ["Call init_process_group before this line, and destroy_process_group after it."]
    if "in DataLoader worker process" in case.text:
        return ["With num_workers=0 the dataset's own frame can be inspected."]
    return []
