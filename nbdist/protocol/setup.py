"""What rank 0 tells of how a run is set up, so that two runs can be compared."""

from nbdist.protocol.events import Note


class Settings(Note, frozen=True):
    """A later note on a section replaces it; see `RunState.settings`. None follows the first step.

    The sections are "command" (`sys.argv`, as "line"), "files" (the text of each config, by
    its path), "TrainingArguments", "DeepSpeed", "model", "weights", "optimizer", "torch",
    "versions" and "environment".
    """

    section: str
    values: dict[str, str]
