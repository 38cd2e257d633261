"""Read a launcher's YAML or JSON file."""

import json
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError

_LARGEST = 2**20


def read_config(path: str) -> dict[str, Any]:
    config = _parse(path, read_small_file(path))
    if not isinstance(config, dict):
        raise NbdistError(f"{path} holds no settings: it needs lines such as `num_processes: 2`.")
    return {str(key): value for key, value in config.items()}


def read_small_file(path: str) -> bytes:
    try:
        if not Path(path).is_file():
            raise NbdistError(f"There is no file {path!r} in {Path.cwd()}: check the path.")
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise NbdistError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _LARGEST:
        raise NbdistError(f"{path} is over 1 MiB, too large for a config file: check the path.")
    return content


def _parse(path: str, content: bytes) -> object:
    import yaml

    if path.endswith(".json"):
        language = "JSON"
    else:
        language = "YAML"
    try:
        # Given bytes, both find the encoding by themselves.
        if language == "JSON":
            return json.loads(content)
        return yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:
        if error.problem_mark:
            line = error.problem_mark.line + 1
        else:
            line = 1
        problem = f"fix line {line} ({error.problem})"
    except yaml.YAMLError:
        problem = "save it as UTF-8 text"
    except (ValueError, RecursionError) as error:
        problem = f"fix it ({error})"
    raise NbdistError(f"{path} is not valid {language}: {problem}.")
