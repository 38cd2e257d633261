"""What changes from run to run, and is no cause: pids, ports, times, ids and temporary paths."""

import re
from collections.abc import Mapping

from nbdist.state import RunState

# By the end of the name of a flag, a config's key or a variable.
_NOISY_NAME = re.compile(
    r"""(?:^|_) (?: p?pid | port | addr | (?:job|run|session|launch|rdzv)_?(?:id|name) | hostname
          | (?:local|node|machine|process)_(?:rank|index) | rdzv_\w+ | main_process_ip
          | (?:out|output|save|log|logs|logging|tmp|temp|cache|run|work|runtime)_?(?:dir|folder)
          | (?:out|output|save|log)_(?:path|file) | exp(?:eriment)?_name
          | timestamp | (?:start|end)_time | created_at ) $
      | ^(?: out | output | standalone )$""",
    re.VERBOSE,
)
_NOISY_VARIABLE = re.compile(
    r"""(?: NBDIST | SLURMD? | SRUN | SBATCH | PBS | LSB | LSF | OMPI | PMIX? | TORCHELASTIC | RAY
          | SSH | XDG | DBUS | TMUX | TERM | VSCODE | JPY | JUPYTER[A-Z]* | IPYTHON[A-Z]* | PYDEVD
          | KUBERNETES | COLAB | PYTEST | SYSTEMD | GPG | CONDA | BASH ) (?:_.*)?
      | (?:(?:LOCAL|GROUP|ROLE|CROSS)_)? (?:WORLD_SIZE|RANK) | (?:LOCAL|CROSS)_SIZE | ROLE_NAME
      | NCCL_HOSTID | _.* | (?:OLD)?PWD | SHLVL | SHELL | PS\d | TMP | TEMP | DISPLAY | COLUMNS
      | LINES | COLORTERM | LS_COLORS | STY | WINDOW | MAIL | ENVIRONMENT | MPLBACKEND
      | (?!.*(?:MODEL|DATASET|REPO|TOKEN|GPU|DEVICE)).*_ID
      | .*_(?:UUID|SOCK|SOCKET|FD|TTY|SERVICE_HOST) | .*_PORT_.*""",
    re.VERBOSE,
)
_RANDOM_PART = re.compile(
    r"""\d{4}[-_.]?[01]\d[-_.]?[0-3]\d [-_T/ ]? [0-2]\d[-_:.]?[0-5]\d (?:[-_:.]?[0-5]\d)? (?!\d)
      | [A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d | (?<![\d.])1[6-9]\d{8}(?:\.\d+)?(?!\d)
      | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12} | \btmp\.?[a-zA-Z0-9_]{8,10}\b
      | (?<=localhost:)\d+ | (?<=\.\d:)\d{4,5} | (?<=\.\d\d:)\d{4,5} | (?<=\.\d\d\d:)\d{4,5}""",
    re.VERBOSE,
)
_TEMPORARY = r"(?:/private)?/(?:tmp|var/tmp|var/folders|dev/shm)/"
_IN_A_LIST = re.compile(rf"(?:^|:){_TEMPORARY}[^:]*")
_LARGE_COUNT = re.compile(r"seed|size|tokens|bytes|steps|samples|param")  # may look like a time


def is_noise(name: str) -> bool:
    words = re.sub(r"[-. ]+", "_", name.lower()).strip("_+")
    return _NOISY_NAME.search(words) is not None


def variables_of(state: RunState) -> dict[str, str]:
    """Search paths are without their temporary folders, which nbdist adds too."""
    variables = {}
    for name, value in state.settings.get("environment", {}).items():
        if name.endswith(("PATH", "PRELOAD")) and (":" in value or name == "PYTHONPATH"):
            value = _IN_A_LIST.sub("", value).strip(":")
            if not value:
                continue
        if not _NOISY_VARIABLE.fullmatch(name):
            variables[name] = value
    return variables


class Noise:
    """Takes what is particular to one run out of a value."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        ids = [v for n, v in environment.items() if re.search("JOB_?ID$", n) and len(v) > 2]
        folders = [_TEMPORARY]
        if own := environment.get("TMPDIR", "").rstrip("/"):
            folders.append(re.escape(own) + "/")
        self._folder = re.compile(rf"(?<![\w.])(?:{'|'.join(folders)})(?:[^\s'\":,/]+/)*")
        self._job = re.compile("|".join(rf"(?<!\d){re.escape(id_)}(?!\d)" for id_ in ids) or "$^")

    def without(self, name: str, value: str | None) -> str | None:
        """Of a temporary path, only its last part counts."""
        if not value or (_LARGE_COUNT.search(name.lower()) and value.isdecimal()):
            return value
        return self._job.sub("…", _RANDOM_PART.sub("…", self._folder.sub("/tmp/", value)))
