import contextlib
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, plan_ranks, resolve, shared_environment, split_line
from nbdist.launching.command import read_command
from nbdist.launching.launchers.accelerate import ACCELERATE
from nbdist.launching.launchers.torchrun import TORCHRUN
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.protocol.program import Program

needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="needs trl")


def on_cpu(command, cell=None, **options):
    return resolve(command, LaunchOptions(**{"device": "cpu", **options}), cell=cell)


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("line", "nproc", "port"),
    [
        ("train.py", 2, None),
        ("MASTER_PORT=29611 nohup python -uB -X dev train.py", 2, 29611),
        ("torchrun train.py", 1, None),
        ("torchrun --nnode=1 --nproc 3 --master_port 29611 train.py", 3, 29611),
        ("PET_NPROC_PER_NODE=3 torchrun --rdzv-endpoint localhost:0 train.py", 3, None),
        ("python -um torch.distributed.run --standalone --nproc_per_node=3 -- train.py", 3, None),
        ("torchrun --nproc-per-node 3 --no-python python train.py", 3, None),
        ("accelerate launch --num-processes 3 --main_process_port 29611 train.py", 3, 29611),
        ("deepspeed --include localhost:1,2,5 --no_local_rank train.py", 3, None),
    ],
)
def test_forms_of_a_line(line, nproc, port):
    spec = on_cpu(f"{line} --nproc 9 'a b'")
    assert (spec.nproc, spec.master_port) == (nproc, port)
    assert plan_ranks(spec)[-1].program == Program("script", "train.py", ("--nproc", "9", "a b"))


def test_modules_cells_and_idle_ranks():
    module = Program("module", "train", ("-x",))
    assert on_cpu("-m train -x").program == on_cpu("torchrun -m train -x").program == module
    assert on_cpu("-m json.tool").title == "json.tool"
    assert on_cpu([]).program == Program("idle")
    cell = on_cpu("A=1 --lr 2", cell="print(1)")
    assert (cell.program, cell.env) == (Program("cell", "print(1)", ("--lr", "2")), {"A": "1"})


def test_words_that_are_already_split_stay_as_they_are():
    assert on_cpu(["train.py", "$(date)", "|", "~"]).program.args == ("$(date)", "|", "~")


def test_the_local_rank_argument():
    def last_args(line):
        return plan_ranks(on_cpu(f"{line} train.py -x", nproc=2))[1].program.args

    assert last_args("python -m torch.distributed.launch") == ("--local-rank=1", "-x")
    assert last_args("python -m torch.distributed.launch --use_env") == ("-x",)
    assert last_args("deepspeed") == ("--local_rank=1", "-x")


def test_the_environment_is_a_terminals(monkeypatch):
    monkeypatch.setenv("JPY_PARENT_PID", "1")
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("RANK", "7")
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    env = shared_environment(on_cpu("A=1 B=1 GLOO_SOCKET_IFNAME=eth0 train.py", env={"B": "2"}))
    assert not env.keys() & {"JPY_PARENT_PID", "MPLBACKEND", "FORCE_COLOR", "RANK"}
    expected = {"A": "1", "B": "2", "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "4"}
    assert expected.items() <= env.items()


def test_one_ranks_memory_limit_beats_the_common_one():
    plans = plan_ranks(on_cpu("train.py", memory_limits={None: 100, 1: 50}))
    assert [plan.watch.memory_limit for plan in plans] == [100, 50]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("torchrun --max_restarts 3 --tee 3 train.py", ["--max_restarts", "--tee"]),
        ("torchrun --nnodes 1:4 --rdzv-backend etcd train.py", ["1:4", "etcd"]),
        ("torchrun --standalone --master-port 29611 train.py", ["29611"]),
        ("accelerate launch --zero_stage 3 train.py", ["--use_deepspeed"]),
        ("RANK=3 torchrun --master-addr node7 train.py", ["node7", "RANK"]),
        ("accelerate launch --log-dir x --use_fsdp train.py", ["--log-dir", "FSDP"]),
        ("CUDA_VISIBLE_DEVICES=3 deepspeed --num_gpus 1 --save_pid train.py", ["=3", "--save_pid"]),
        ("deepspeed -q --hostfile=None train.py", ["None"]),
        ("deepspeed -H /dev/null train.py", ["/dev/null"]),
        ("accelerate launch --use_tp --tp_size 2 train.py", ["--use_tp", "--tp_size"]),
        ("accelerate launch --ipex --use_xpu train.py", ["--ipex", "--use_xpu"]),
        ("accelerate launch --fp8_opt_level O2 --mpirun_ccl 1 train.py", ["_level", "_ccl"]),
    ],
)
def test_what_is_not_honoured_is_named(line, named):
    notices = on_cpu(line).notices
    assert len(notices) == len(named)
    assert all(name in notice for name, notice in zip(named, notices, strict=True))


@pytest.mark.parametrize(
    ("line", "options", "named"),
    [
        ("missing.py", {}, "missing.py"),
        ("-m no_such_package.train", {}, "no_such_package"),
        ("-m json.trian", {}, "json.trian"),
        ("-m train.py", {}, "no module train.py"),
        ("python -u run.sh", {}, "not a Python program"),
        ("python -c 'print(1)'", {}, "-c"),
        ("/no/such/python train.py", {}, "/no/such/python"),
        ("sbatch run.sh", {}, "sbatch"),
        ("./windows.sh", {}, "Windows line endings"),
        ("nbdist run train.py", {}, "begins with nbdist"),
        ("torchrun --nproc-per-nod3 2 train.py", {}, "did you mean --nproc_per_node"),
        ("torchrun --nproc-per-node 0 train.py", {}, "--nproc-per-node"),
        ("torchrun --nproc-per-node 2", {}, "nothing to run"),
        ("torchrun --master-port 70000 train.py", {}, "port"),
        ("torchrun --node-rank 1 train.py", {}, "node rank"),
        ("torchrun --no-python torchrun train.py", {}, "in every rank"),
        ("accelerate launch --tpu train.py", {}, "XLA"),
        ("accelerate launch --config_file none.yaml train.py", {}, "none.yaml"),
        ("deepspeed --num_gpus 2 --include localhost:0 train.py", {}, "only one of"),
        ("train.py", {"nproc": 0}, "1 or more"),
        ("train.py", {"nproc": 10**6}, "too many"),
        ("train.py", {"device": "tpu"}, "tpu"),
        ("train.py", {"hang_timeout": float("nan")}, "hang-timeout"),
        ("train.py", {"memory_limits": {2: 100}}, "rank 2"),
        ("train.py", {"env": {"A": 1}}, "string"),
        ("train.py", {"env": {"A": "\0"}}, "character"),
    ],
)
def test_a_wrong_launch_gets_one_sentence(project, line, options, named):
    executable(project / "run.sh", "#!/bin/bash\ntorchrun train.py\n")
    executable(project / "windows.sh", "#!/bin/bash\r\ntorchrun train.py\r\n")
    with pytest.raises(NbdistError) as refusal:
        on_cpu(line, **options)
    assert named in str(refusal.value)
    assert ". " not in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nnodes 2:4 --node-rank 1 --rdzv-endpoint node0:29400",
        "accelerate launch --num_machines 2 --machine_rank 1 --main_process_ip node0",
        "deepspeed --hostfile hosts --node_rank 1 --master_addr node0",
    ],
)
def test_each_launcher_describes_its_machines_in_one_place(project, line):
    (project / "hosts").write_text("node0 slots=4\n# spare slots=4\nnode1 slots=4\n")
    read_command(request := ParsedCommand(), [*line.split(), "train.py"])
    found = request.rendezvous
    assert (found.machines, found.machine_rank, found.address) == (2, 1, "node0")


def test_another_interpreter_needs_torch(project):
    venv.create(project / "other", symlinks=True)
    python = project / "other/bin/python"
    executable(project / "other/bin/torchrun", f"#!{python}\n")
    with pytest.raises(NbdistError, match=r"torch is not installed for .*other/bin/python"):
        on_cpu("other/bin/torchrun train.py")

    roots = (str(Path(find_spec(name).origin).parents[1]) for name in ("nbdist", "torch"))
    next(project.glob("other/lib/*/site-packages")).joinpath("a.pth").write_text("\n".join(roots))
    spec = on_cpu("other/bin/python -u train.py")
    assert (spec.python, spec.python_flags) == (str(python), ("-u",))


def test_a_console_script_is_found_on_the_path(project, monkeypatch):
    executable(project / "bin/finetune", f"#!{sys.executable}\nimport sys\n")
    monkeypatch.setenv("PATH", str(project / "bin"), prepend=":")
    program = on_cpu("torchrun --no-python finetune go").program
    assert program == Program("script", str(project / "bin/finetune"), ("go",))


@needs_trl
@pytest.mark.parametrize(
    ("line", "launcher", "nproc"),
    [
        ("torchrun --nproc-per-node 3 --no-python trl sft", "torchrun", 3),
        ("trl sft", "torchrun", 2),
        ("trl sft --nproc_per_node 3", "torchrun", 3),
        ("trl sft --accelerate_config fsdp2 --num_processes=3", "accelerate", 3),
    ],
)
def test_trl_starts_no_second_launcher(line, launcher, nproc):
    spec = on_cpu(f"{line} --gradient_accumulation_steps 4")
    assert spec.program.target.endswith("trl/scripts/sft.py")
    assert spec.program.args == ("--gradient_accumulation_steps", "4")
    assert (spec.launcher, spec.nproc) == (launcher, nproc)


@needs_trl
def test_trl_takes_the_launchers_settings_from_its_config(project):
    (project / "sft.yaml").write_text("learning_rate: 0.1\nnproc_per_node: 3\n")
    spec = on_cpu("trl sft --config sft.yaml")
    assert (spec.nproc, spec.program.args) == (3, ("--config", "sft.yaml"))


def test_llamafactory_starts_no_second_launcher(project):
    (project / "llamafactory").mkdir()
    (project / "llamafactory/launcher.py").touch()
    spec = on_cpu("NPROC_PER_NODE=3 llamafactory-cli train lora.yaml")
    assert (spec.nproc, spec.title, spec.program.args) == (3, "launcher.py", ("lora.yaml",))


def test_resolving_imports_no_torch():
    code = (
        "from nbdist.launching import *; import sys; resolve('train.py', LaunchOptions(nproc=1));"
    )
    code += "print({'torch', 'yaml'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


LAUNCHERS = ["", "torchrun", "accelerate launch", "deepspeed", "python", "python -m"]
FLAGS = [*TORCHRUN.valued, *TORCHRUN.switches, *ACCELERATE.valued, *ACCELERATE.switches]
FLAGS += ["include", "exclude", "hostfile", "num_gpus", "num_nodes"]
VALUES = st.sampled_from(["0", "2", "-1", "a:b@c", "fp8", ".", "train.py", "x" * 300, "-m", "²"])
WORDS = st.sampled_from([f"--{flag}" for flag in FLAGS]) | VALUES | st.text(max_size=8)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(LAUNCHERS), st.lists(WORDS, max_size=5), st.sampled_from(" ="))
def test_any_line_is_read_or_refused(launcher, words, joint):
    with contextlib.suppress(NbdistError):
        line = split_line(f"{launcher} {joint.join(words)} train.py".replace("\0", ""))
        assert read_command(ParsedCommand(), line).kind in ("script", "module", "idle")
