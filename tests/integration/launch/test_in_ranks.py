"""A launcher's line, all the way into real ranks."""

import json

import pytest

import nbdist

SCRIPT = """\
import json, os, sys
import torch.distributed as dist
dist.init_process_group("gloo")
with open(f"rank{dist.get_rank()}.json", "w") as file:
    json.dump([sys.argv[1:], os.environ["LOCAL_SIZE"], os.environ["NOTE"]], file)
"""


def test_a_deepspeed_line_forms_its_group(project):
    (project / "train.py").write_text(SCRIPT)
    line = "NOTE='a; b' deepspeed --num_gpus=2 \\\n train.py '$(date)'"
    with nbdist.launch(line, device="cpu", warm=False) as cluster:
        cluster.resume()
        assert cluster.state.status == "finished", cluster.why()
    seen = json.loads((project / "rank1.json").read_text())
    assert seen == [["--local_rank=1", "$(date)"], "2", "a; b"]


@pytest.mark.parametrize(
    ("flags", "distributed"), [("--num_processes 1", False), ("--use_fsdp --num_processes 1", True)]
)
def test_accelerate_makes_a_single_process_a_rank_only_in_a_distributed_mode(
    project, flags, distributed
):
    (project / "train.py").write_text("import os")
    with nbdist.launch(f"accelerate launch {flags} train.py", device="cpu") as cluster:
        cluster.resume()
        found = cluster.eval(
            "[name in os.environ for name in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE')]"
        )
        assert (cluster.why().outcome, found) == ("ok", [[distributed] * 3])
