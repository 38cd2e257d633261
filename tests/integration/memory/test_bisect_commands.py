"""How a search and a sandbox edit a command. Nothing is launched."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from nbdist.bisection.parameter import Range, SearchParameter
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.sandbox import in_sandbox
from nbdist.protocol.program import Program
from nbdist.protocol.trials import FilesRead


@pytest.fixture
def launch(tmp_path):
    def spec(line, source=""):
        (tmp_path / "train.py").write_text(source)
        program = Program("script", "train.py", tuple(shlex.split(line)))
        return LaunchSpec(program, f"train.py {line}".strip(), 2, "cpu", "python", str(tmp_path))

    return spec


@pytest.mark.parametrize(
    ("before", "after", "current"),
    [
        ("--batch_size 8 --lr 1", "--batch_size 5 --lr 1", 8),
        ("--batch-size=8", "--batch-size=5", 8),
        ("train.batch_size=8 lr=1", "train.batch_size=5 lr=1", 8),
        ("++train.batch_size=8", "++train.batch_size=5", 8),
        ("--data.batch_size 8", "--data.batch_size 5", 8),
        ("--batch-size 4 --batch-size 8", "--batch-size 5 --batch-size 5", 8),
        ("batch_size=8 eval.batch_size=2", "batch_size=5 eval.batch_size=2", 8),
        ("--eval_batch_size 8", "--eval_batch_size 8 --batch_size 5", None),
        ("--fast --batch_size auto", "--fast --batch_size 5", None),
        ("lr=1", "lr=1 batch_size=5", None),
        ("", "--batch_size 5", None),
    ],
)
def test_the_scripts_own_option_is_set(launch, tmp_path, before, after, current):
    parameter = SearchParameter(launch(before), "batch_size")
    edited = parameter.set(5, tmp_path)
    assert shlex.join(edited.program.args) == after
    assert edited.command == f"train.py {after}"
    assert parameter.current == current


def test_an_appended_option_is_spelt_as_the_script_declares_it(launch, tmp_path):
    parameter = SearchParameter(
        launch("", source="parser.add_argument('--batch-size')"), "batch_size"
    )
    assert parameter.set(5, tmp_path).program.args == ("--batch-size", "5")


def test_a_variable_is_set(launch, tmp_path):
    edited = SearchParameter(launch("--BATCH 1"), "env:BATCH").set(5, tmp_path)
    assert (edited.run_env, edited.program.args) == ({"BATCH": "5"}, ("--BATCH", "1"))


def test_a_yaml_config_is_edited_in_a_copy_and_nothing_else_changes(launch, tmp_path):
    text = "# é\nlr: 1e-4\nnet: !Net {}\ntrain:\n  batch_size: &b 8  # per GPU\nother: *b\n"
    (tmp_path / "run.yaml").write_text(text)
    parameter = SearchParameter(launch("--config=run.yaml"), "batch_size")
    (argument,) = parameter.set(128, tmp_path / "copies").program.args
    assert Path(argument.removeprefix("--config=")).read_text() == text.replace("&b 8", "&b 128")
    assert (tmp_path / "run.yaml").read_text() == text
    assert parameter.current == 8


def test_a_json_config_is_edited_and_a_data_file_is_not(launch, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"a": {"batch_size": 8}, "b": 1}, indent="\t"))
    (tmp_path / "data.json").write_text('{"batch_size": 1}\n{"batch_size": 2}\n')
    config, data = (
        SearchParameter(launch("run.json data.json"), "batch_size").set(5, tmp_path).program.args
    )
    assert json.loads(Path(config).read_text()) == {"a": {"batch_size": 5}, "b": 1}
    assert data == "data.json"


CONFIGS = {
    "large.yaml": ("batch_size: 8\n" + "# padding\n" * 120_000, "utf-8"),
    "WIDE.YML": ("\ufeff# é\r\ntrain:\r\n  batch_size: 8\r\n", "utf-16-be"),
    "unmarked.json": ('{"batch_size": 8}', "utf-16-le"),
    "legacy.yaml": ("# é €\nbatch_size: 8\n", "cp1252"),
    "config": ("\ufeffbatch-size: 8", "utf-8"),
    "run.toml": ("[train]\nbatch_size = 8  # per GPU: é\n", "utf-8"),
    "run.jsonc": ('{\n  // a: b\n  "batch_size": 8,\n}', "utf-8"),
    "run.py": ("lr = 1e-3\nbatch_size: int = 8\n", "utf-8"),
    "run.env": ('export BATCH_SIZE="8"\n', "utf-8"),
    "args.txt": ("--batch-size\n8\n", "utf-8"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_only_the_number_changes_whatever_the_size_encoding_and_suffix(launch, tmp_path, name):
    text, encoding = CONFIGS[name]
    (tmp_path / name).write_bytes(text.encode(encoding))
    parameter = SearchParameter(launch(name), "batch_size")
    (copy,) = parameter.set(512, tmp_path / "copies").program.args
    assert Path(copy).read_bytes() == text.replace("8", "512").encode(encoding)
    assert parameter.current == 8


@pytest.mark.parametrize(
    "text",
    [
        "<batch_size>8</batch_size>",
        "a = dict(\nbatch_size=8,\n)\nb = dict(\nbatch_size=1)\nc = dict(\nbatch_size=2,\n)",
    ],
)
def test_a_config_that_cannot_be_edited_is_known_by_name(launch, tmp_path, text):
    (tmp_path / "run.cfg").write_text(text)
    parameter = SearchParameter(launch("run.cfg"), "batch_size")
    assert parameter.appended
    assert parameter.out_of_reach(FilesRead()) == [tmp_path / "run.cfg"]


def test_the_command_line_wins_over_its_config(launch, tmp_path):
    (tmp_path / "run.yaml").write_text("batch_size: 8")
    edited = SearchParameter(launch("run.yaml batch_size=2"), "batch_size").set(5, tmp_path)
    assert edited.program.args == ("run.yaml", "batch_size=5")


def test_an_ambiguous_name_is_refused(launch):
    with pytest.raises(NbdistError, match=r"eval\.batch_size or train\.batch_size"):
        SearchParameter(launch("train.batch_size=8 eval.batch_size=2"), "batch_size")


@pytest.mark.parametrize("text", ["b", "b=8", "b=1..", "=1..8", "b=1.5..8", "b=9..2", "b=0..8"])
def test_a_bad_range_says_how_to_write_one(text):
    with pytest.raises(NbdistError, match="write"):
        Range.parse(text)


def test_without_an_overlay_output_folders_move_but_not_inputs(launch, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "run.yaml").write_text("trainer: {save_dir: runs, log_dir: null}\n")
    line = "run.yaml --output-dir out --checkpoint_dir weights"
    scratch = tmp_path / "scratch"
    spec = in_sandbox(launch(line), scratch)
    config, _, output, _, weights = spec.sandbox.args_without_overlay
    assert spec.program == launch(line).program
    trainer = yaml.safe_load(Path(config).read_text())["trainer"]
    assert Path(output).is_relative_to(scratch) and Path(output).is_dir()
    assert Path(trainer["save_dir"]).is_relative_to(scratch)
    assert (weights, trainer["log_dir"]) == ("weights", None)
    assert spec.sandboxed and spec.env["WANDB_MODE"] == "disabled"

    Path(output, "checkpoint").touch()
    assert in_sandbox(launch(line), scratch) == spec
    assert not any(Path(output).iterdir())
