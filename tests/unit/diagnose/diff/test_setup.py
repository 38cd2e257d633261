"""What differs in how two runs were set up, and what is left out."""

import pytest

from nbdist.common.nesting import MOST_SETTINGS
from nbdist.diagnose.diff import diff_runs
from nbdist.diagnose.diff.files import parsed_config
from nbdist.protocol.source import SourceFiles
from tests.unit.diagnose.diff.runs import run, since, table


def launched(arguments, launcher="torchrun", **setup):
    line = f"train.py {arguments}"
    return run(typed=f"{launcher} {line}", command={"line": line}, **setup)


def causes(a, b):
    return table(diff_runs(a, b).causes)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("--output_dir a --lr 1", "--lr=1 --output-dir b"),
        ("--data /tmp/tmpab12cd34/x.json", "--data /tmp/pytest-3/b/x.json"),
        ("--to runs/2026-01-02_03-04-05/m", "--to runs/2026-02-03_11-14-15/m"),
        ("--to runs/20260102-030405", "--to runs/20260203-111415"),
        ("--tag t1767225600", "--tag t1767312000"),
        ("--url tcp://127.0.0.1:29500", "--url tcp://127.0.0.1:41234"),
        ("--local-rank=0 hydra.run.dir=a", "hydra.run.dir=b"),
    ],
)
def test_noise_in_arguments(a, b):
    assert causes(launched(a), launched(b)) == []


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("--lr 1e-4", "--lr 1e-3", ("--lr", "1e-4", "1e-3")),
        ("", "--bf16", ("--bf16", None, "given")),
        ("--shift -1", "--shift -2", ("--shift", "-1", "-2")),
        ("optim.lr=1 b=2", "b=2 optim.lr=3", ("optim.lr", "1", "3")),
        ("dpo", "grpo", ("arguments", "dpo", "grpo")),
        ("--seed 1767225600", "--seed 1767312000", ("--seed", "1767225600", "1767312000")),
        ("--data /tmp/a.json", "--data /tmp/b.json", ("--data", "/tmp/a.json", "/tmp/b.json")),
        ("--from c-10000", "--from c-20000", ("--from", "c-10000", "c-20000")),
        ("--report a", "--report b", ("--report", "a", "b")),
    ],
)
def test_arguments_that_differ(a, b, expected):
    assert causes(launched(a), launched(b)) == [(f"command: {expected[0]}", *expected[1:])]


def test_a_launchers_ports_and_a_jobs_ids_are_left_out():
    def job(number, launcher):
        variables = {
            **dict.fromkeys(("SLURM_JOB_ID", "MASTER_PORT", "WANDB_RUN_ID", "SSH_TTY"), number),
            "PYTHONPATH": f"/tmp/nbdist-{number}x:/src",
        }
        return launched(f"--to /scratch/{number}/m", launcher, environment=variables)

    a = job("4711", "torchrun --standalone --nproc_per_node 2")
    assert causes(a, job("4712", "torchrun --master-port 1 --rdzv_id=7 --nproc-per-node=2")) == []


@pytest.mark.parametrize("name", ["MODEL_ID", "GROUP_SIZE", "LORA_RANK", "CUDA_VISIBLE_DEVICES"])
def test_variables_that_only_look_like_noise(name):
    a, b = run(environment={name: "1"}), run(environment={name: "2"})
    assert causes(a, b) == [(f"environment: {name}", "1", "2")]


def test_configs_are_compared_by_key_or_else_by_line():
    a = {"/a/one.yaml": "optim: {lr: 1}\ntoken: ***\nrun_name: a", "/a/x.toml": "n = 1\n"}
    b = {"/b/two.yaml": "token: ***\noptim:\n  lr: 2\nrun_name: b", "/b/x.toml": "n = 2\n"}
    assert causes(run(files=a), run(files=b)) == [
        ("config: x.toml", "n = 1", "n = 2"),
        ("config: one.yaml → two.yaml optim.lr", "1", "2"),
    ]


def test_a_config_that_expands_without_end_is_cut_off():
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 30)]
    text = "\n".join(["k0: &k0 [*k0]", *levels])
    assert len(parsed_config("a.yaml", text)) == MOST_SETTINGS


def test_files_are_matched_in_a_project_that_has_moved():
    names = ("train.py", "a/__init__.py", "b/__init__.py", "b/util.py")
    a = {f"/old/{name}": f"# {name}\n" for name in names}
    b = {f"/new/v2/{name}": f"# {name}\n" for name in (names[0], *names[:0:-1], "more.py")}
    assert causes(run(sources=a), run(sources=b)) == []
    b["/new/v2/b/__init__.py"] += "x = 1\n" * 100
    (found,) = diff_runs(run(sources=a), run(sources=b)).causes
    assert (found.what, found.patch.splitlines()[-1]) == (
        "code: b/__init__.py",
        "… and 62 more lines",
    )


def test_a_renamed_script_and_a_large_file():
    a, b = run(sources={"/p/one.py": "x = 1"}), run(sources={"/p/two.py": "x = 2"})
    for state, checksum in ((a, 1), (b, 2)):
        state.apply(SourceFiles({}, {"/p/large.py": checksum}), 0, rank=0)
    names = [what for what, _, _ in causes(a, b)]
    assert names == ["code: one.py → two.py", "code: large.py (too large to show)"]


def test_a_library_that_only_one_run_imported_is_no_difference():
    a, b = run(versions={"torch": "2.6", "peft": "1"}), run(versions={"torch": "2.7"})
    assert causes(a, b) == [("versions: torch", "2.6", "2.7")]


def test_seeds_that_nobody_chose_count_only_if_the_runs_part():
    a, b = ({"torch": {"seed": str(2**60 + n)}} for n in (1, 2))
    assert diff_runs(run(**a), run(**b)).same
    assert causes(run(**a), run(change=since(1, loss=5.0), **b))[0][0] == "torch: seed"


def test_what_explains_the_first_parting_comes_first():
    def started(n, **changes):
        arguments = f"--logging-steps {n} --dropout {n} --warmup {n} --shuffle {n}"
        return launched(arguments, environment={"EDITOR": n, "NCCL_ALGO": n}, **changes)

    def order(**fields):
        found = diff_runs(started("1"), started("2", change=since(2, **fields)))
        return [difference.name for difference in found.causes]

    rest = ["NCCL_ALGO", "--logging-steps", "EDITOR"]
    assert order(lr=1.0) == ["--warmup", "--dropout", "--shuffle", *rest]
    assert order(input_fingerprint=1) == ["--shuffle", "--dropout", "--warmup", *rest]
