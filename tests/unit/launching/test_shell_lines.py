import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.cli.options import Parser, add_launch_options
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, command, resolve, split_line
from nbdist.launching.jobs import starts_own_ranks
from nbdist.launching.shell_lines import needs_shell
from nbdist.magics.lines import fill_in, read_line
from nbdist.protocol.program import Program
from nbdist.rank import job_hook


def on_cpu(line, **options):
    return resolve(line, LaunchOptions(device="cpu", **options))


@pytest.mark.parametrize(
    "line",
    [
        "cd x && torchrun a.py",
        "torchrun a.py 2>&1 | tee log",
        "torchrun --nproc-per-node $(nproc) a.py",
        'torchrun a.py --out "run-`date`"',
        'torchrun --master-port "$RANDOM" a.py --name ${MODEL##*/}',
        "mkdir out\ntorchrun a.py",
        "  torchrun a.py\n  torchrun b.py",
        "cat <<EOF > a.yaml\nname: “it's”\nEOF",
    ],
)
def test_lines_for_a_shell(line):
    assert needs_shell(line)


@pytest.mark.parametrize(
    "line",
    [
        'torchrun a.py --json \'{"a": "$(x)|y"}\' *.txt --name it’s',
        'A=1 torchrun a.py "${HOME}/x" ${PORT:-29500}',
        "export A=1\nB=2\ntorchrun a.py \\\n--lr 1\n--epochs 2\n   last",
    ],
)
def test_lines_that_are_one_command(line):
    assert not needs_shell(line)


def test_variables_are_read_as_a_shell_would(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", "old")
    monkeypatch.setenv("PWD", "/stale")
    monkeypatch.chdir(tmp_path)
    words = split_line("export OUT=new\nLOG=$OUT/log\nOUT=last a.py $OUT $LOG $PWD")
    assert words[-3:] == ["new", "new/log", str(tmp_path)]


@pytest.mark.parametrize("prompt", ["!", "! ", "$ "])
def test_a_pasted_prompt_is_left_out(project, prompt):
    assert on_cpu(f"{prompt}torchrun train.py").program == Program("script", "train.py")


@pytest.mark.parametrize(("word", "named"), [("“a b”", "“"), ("--name=‘a’", "‘"), ("—lr 1", "—")])
def test_typographic_characters_are_named(project, word, named):
    with pytest.raises(NbdistError, match=f"the typographic {named}"):
        on_cpu(f"train.py {word}")


@pytest.mark.parametrize(
    ("line", "words", "title"),
    [
        ("bash run.sh 8", ["bash", "run.sh", "8"], "run.sh"),
        ("A=1 run.sh", ["bash", "run.sh"], "run.sh"),
        ("timeout 5 torchrun train.py", ["timeout", "5", "torchrun", "train.py"], "train.py"),
        ("env -u A torchrun train.py", ["env", "-u", "A", "torchrun", "train.py"], "train.py"),
        ("ls | wc", ["bash", "-c", "ls | wc"], "bash"),
    ],
)
def test_other_commands_are_run_as_they_are(project, line, words, title):
    (project / "run.sh").write_text("torchrun train.py\n")
    spec = on_cpu(line)
    assert (spec.is_job, spec.title) == (True, title)
    assert [spec.program.target, *spec.program.args] == words


@pytest.mark.parametrize(
    ("source", "spawns"),
    [
        ("os.environ['RANK'] = '0'\nmp.spawn(main, nprocs=2)", True),
        ("Process(target=run).start()\ninit_process_group('gloo', rank=r)", True),
        ("subprocess.run(['torchrun', 'a.py'])", True),
        ("main() if 'RANK' in os.environ else mp.spawn(main, nprocs=2)", False),
        ("Process(target=monitor).start()\ninit_process_group('gloo')", False),
        ("Process(target=monitor)\ninit_process_group(rank=int(os.getenv('RANK')))", False),
        ("def go():\n  mp.spawn(main)\nif __name__ == '__main__':\n  go()", True),
        ("if args.spawn:\n  mp.spawn(main, nprocs=2)\nelse:\n  main()", False),
        ("gevent.spawn(upload, path)", False),
        ("seeds = SeedSequence(0).spawn(4)", False),
    ],
)
def test_a_script_that_always_starts_its_own_ranks(source, spawns):
    assert starts_own_ranks(Program("cell", source)) == spawns


def test_an_exported_variable_and_quoted_typography_need_no_shell(monkeypatch):
    monkeypatch.setenv("HOSTNAME", "box")
    assert not needs_shell("train.py --name $HOSTNAME --prompt 'say=“hi”'")


def test_a_bare_script_in_a_pipeline_is_told_to_use_a_launcher(project):
    with pytest.raises(NbdistError, match=r"cannot start train\.py by itself"):
        on_cpu("train.py | tee log")


def test_the_hook_knows_every_launcher_and_nothing_else():
    for name in command._MODULES:
        assert job_hook.is_launcher(["-u", "-W", "ignore", "-m", name, "launch", "a.py"])
    assert job_hook.is_launcher(["/env/bin/torchrun", "a.py"])
    for words in (["bin/accelerate", "env"], ["-c", "torchrun"], ["a.py", "torchrun"], []):
        assert not job_hook.is_launcher(words)


def test_our_options_are_parted_from_a_line_for_a_shell():
    parser = Parser()
    add_launch_options(parser)
    variables = {"n": 3, "flags": "--lr 1", "path": "a b", "line": "torchrun a.py"}
    options, rest = read_line(parser, "-n {n} --cold cd {path} && a.sh {flags} > $X", variables)
    assert (options.nproc, options.warm, rest) == (3, False, "cd 'a b' && a.sh --lr 1 > $X")
    assert read_line(parser, "{line} {path}", variables)[1] == ["torchrun", "a.py", "a b"]
    assert read_line(parser, "-n 2 -- -m a {other}", variables)[1] == ["-m", "a", "{other}"]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.text(alphabet="a $`'\"\\;|&(){}*!#\n", min_size=1))
def test_a_notebooks_variable_stays_one_word_of_text(value):
    line = fill_in("printf '<%s>' {v} \"x{v}\" '{v}y'", {"v": value})
    assert split_line(line)[2:] == [value, f"x{value}", f"{value}y"]
    assert not needs_shell(line)
    printed = subprocess.run(["bash", "-c", line], capture_output=True, text=True, check=True)
    assert printed.stdout == f"<{value}><x{value}><{value}y>"
