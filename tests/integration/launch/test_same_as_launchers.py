"""Our environments against those of the installed launchers themselves."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from nbdist.launching import LaunchOptions, plan_ranks, resolve, shared_environment, split_line
from nbdist.launching.command import read_command
from nbdist.launching.launchers.torchrun import TORCHRUN
from nbdist.launching.parsed_command import ParsedCommand

DUMP = """
import json, os, sys
with open(f"rank{os.environ['RANK']}.json", "w") as file:
    json.dump([dict(os.environ), sys.argv[1:]], file)
"""
# Runs accelerate's own launch_command up to the point where it would start processes.
ACCELERATE = """
import json, os, sys, types
from accelerate.commands import launch
from accelerate.utils import launch as preparation
from torch.distributed.run import get_args_parser

def record(env):
    results.append({k: v for k, v in env.items() if os.environ.get(k) != v})

results = []
preparation.is_fp8_available = lambda: True
preparation.is_port_in_use = lambda port: False
preparation.get_torch_accelerator_backend = lambda **_: ("cuda", None)
launch.multi_gpu_launcher = lambda args: record(preparation.prepare_multi_gpu_env(args))
launch.deepspeed_launcher = lambda args: record(preparation.prepare_deepspeed_cmd_env(args)[1])
launch.simple_launcher = lambda args: record(preparation.prepare_simple_launcher_cmd_env(args)[1])
for words in json.load(sys.stdin):
    launch.launch_command(launch.launch_command_parser().parse_args(words))
flags = {a.dest: a.nargs == 0 for a in get_args_parser()._actions if a.option_strings}
print(json.dumps([results, flags]))
"""
FILES = {
    "mesh.yaml": """
distributed_type: FSDP
num_processes: 8
gpu_ids: 0,1,2,3,4,5,6,7
debug: true
enable_cpu_affinity: true
dynamo_config: {dynamo_backend: INDUCTOR, use_dynamic: true}
fsdp_config: {version: 2, fsdp_ignored_modules: lm_head, transformer_layer_cls_to_wrap: Block}
parallelism_config: {parallelism_config_cp_size: 2, parallelism_config_sp_size: 2}
""",
    "fp8.yaml": """
distributed_type: MULTI_GPU
num_processes: 2
mixed_precision: fp8
fp8_config: {backend: TE, margin: 2, override_linear_precision: [true, false, true]}
""",
    "old.json": '{"distributed_type": "MULTI_GPU", "num_processes": 2, "fp16": true}',
}
LINES = [
    "--multi_gpu --num-processes 2 --mixed-precision fp16 --gpu_ids 2,3",
    "--cpu --num_processes 1",
    "--num_processes 1 --dynamo_backend inductor --dynamo_use_fullgraph --enable_cpu_affinity",
    "--use_fsdp --num_processes 2 --fsdp_offload_params True --fsdp_min_num_params 5",
    "--use_deepspeed --num_processes 2 --zero_stage 2 --gradient_clipping 0.5 --debug",
    "--use_deepspeed --num_processes 2 --deepspeed_config_file ds.json --zero3_init_flag True",
    "--multi_gpu --num_processes 2 --mixed_precision fp8 --fp8_pad_inner_dim no --fp8_backend ao",
    "--config_file mesh.yaml --fsdp_version 1 --num_cpu_threads_per_process 3",
    *(f"--config_file {name}" for name in FILES),
]


def test_torchrun(project):
    (project / "dump.py").write_text(DUMP)
    line = "--nproc-per-node 2 --role trainer --rdzv-id job7 dump.py --lr 3e-4"
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words = ["-m", "torch.distributed.launch", *rendezvous, *line.split()]
    subprocess.run([sys.executable, *words], env=os.environ, check=True, capture_output=True)
    spec = resolve(words, LaunchOptions(device="cpu"))

    for plan in plan_ranks(spec):
        theirs, args = json.loads((project / f"rank{plan.rank}.json").read_text())
        ours = shared_environment(spec) | plan.env
        assert list(plan.program.args) == args
        # Those of torchrun's own agent, the port that the node adds, and what CPU ranks need.
        agent = {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE", "MASTER_PORT"}
        added = {"ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME"}
        differing = {name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)}
        assert differing - agent - {"LC_CTYPE"} == added


@pytest.mark.skipif(not find_spec("trl"), reason="needs accelerate, and trl's config files")
def test_accelerate_and_the_flags_of_torchrun(project):
    for name, text in FILES.items():
        (project / name).write_text(text)
    bundled = Path(find_spec("trl").origin).with_name("accelerate_configs").glob("*.yaml")
    lines = LINES + [f"--config_file {path}" for path in sorted(bundled)]
    commands = [[*split_line(line), "train.py"] for line in lines]
    output = subprocess.check_output(
        [sys.executable, "-c", ACCELERATE], input=json.dumps(commands), text=True
    )
    environments, torchrun_flags = json.loads(output.splitlines()[-1])

    for words, theirs in zip(commands, environments, strict=True):
        request = ParsedCommand()
        read_command(request, ["accelerate", "launch", *words])
        assert (request.device == "cpu") == (theirs.pop("ACCELERATE_USE_CPU", "") == "True")
        ours = {name: value for name, value in request.env.items() if os.getenv(name) != value}
        theirs = {name: theirs[name] for name in theirs if not name.startswith("MASTER_")}
        assert ours == theirs, words
    ours = dict.fromkeys(TORCHRUN.valued, False) | dict.fromkeys(TORCHRUN.switches, True)
    assert torchrun_flags.items() - ours.items() == {("help", True)}
