"""Estimates, against torch's own profiler and against arithmetic."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import nbdist
from nbdist import NbdistError
from nbdist.estimation.workload import Estimate, Peak, Workload
from nbdist.views.memory.estimate import estimate_html, estimate_text
from tests.support import run_command

GIB = 2**30

# One process, because transformers is slow to import. A group can be made only once: FSDP is last.
MANY_ESTIMATES = """
import json, sys
from pathlib import Path
from benchmarks.estimates import CONFIGS, real_peak, write
from nbdist import NbdistError
from nbdist.estimation.simulation.step import simulate
from nbdist.estimation.workload import Workload

models = {name: write(CONFIGS[name], Path(sys.argv[1], name)) for name in ("llama", "gpt2")}

def parts(name, **changes):
    usual = dict(nproc=1, device="cpu", batch_size=2, seq_len=64, dtype="fp32")
    try:
        return simulate(Workload(model=models[name], **usual | changes)).parts
    except NbdistError as error:
        return str(error)

print(json.dumps({
    "llama": parts("llama", lora_r=8),
    "real llama": real_peak(models["llama"], 2, 64, lora_r=8),
    "gpt2": parts("gpt2", checkpointing=True),
    "real gpt2": real_peak(models["gpt2"], 2, 64, checkpointing=True),
    "dropout on cpu": parts("gpt2", lora_r=8, seq_len=1024),
    "dropout on cuda": parts("gpt2", lora_r=8, seq_len=1024, device="cuda"),
    "4bit": parts("llama", lora_r=8, quantize="4bit"),
    "misspelt": parts("llama", lora_r=8, lora_targets=("q_proj", "vproj")),
    "too long": parts("gpt2", seq_len=1025),
    "ddp": parts("llama", nproc=4),
    "broadcast": parts("llama", nproc=2, lora_r=8, batch_size=1, seq_len=4),
    "fsdp": parts("llama", nproc=4, strategy="fsdp"),
}))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-c", MANY_ESTIMATES, tmp_path_factory.mktemp("models")]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_peak_is_within_one_percent_of_a_real_run(found, name):
    assert sum(found[name].values()) == pytest.approx(found[f"real {name}"], rel=0.01)


def test_ddp_adds_buckets_and_fsdp_divides_what_lasts(found):
    ddp, fsdp = found["ddp"], found["fsdp"]
    assert ddp["gradient buckets"] == ddp["trainable parameters"]
    assert fsdp["trainable parameters"] == ddp["trainable parameters"] / 4
    assert fsdp["optimizer state"] == pytest.approx(ddp["optimizer state"] / 4, rel=0.001)
    assert fsdp["gathered parameters"] > 0


def test_ddps_first_broadcast_can_be_the_peak(found):
    weights = found["llama"]["frozen parameters"] + found["llama"]["trainable parameters"]
    assert sum(found["broadcast"].values()) == pytest.approx(2 * weights, rel=0.001)


def test_a_gpu_does_not_keep_the_attention_matrix(found):
    matrices = 4 * 2 * 8 * 1024 * 1024 * 4  # layers, batch, heads, tokens squared, bytes
    on_cpu, on_cuda = (found[f"dropout on {device}"]["activations"] for device in ("cpu", "cuda"))
    assert on_cpu - on_cuda > matrices


def test_quantization_shrinks_the_linear_layers_only(found):
    linear = 4 * (4 * 256 * 256 + 3 * 256 * 688)
    saved = found["llama"]["frozen parameters"] - found["4bit"]["frozen parameters"]
    assert saved == linear * (4 - 4.5 / 8)


def test_what_the_model_cannot_do_is_refused(found):
    assert "no layer named vproj" in found["misspelt"] and "v_proj" in found["misspelt"]
    assert "only 1024 positions" in found["too long"]


def test_the_command_prints_one_json_object(tmp_path):
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 100}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "gpt2", **sizes}))
    done = run_command("estimate", "-n", 1, config, "--json", "--gpu-memory", "48GiB")
    estimate = json.loads(done.stdout)
    assert (done.returncode, estimate["schema"], estimate["fits"]) == (0, 1, True)
    assert estimate["peak_bytes"] == sum(estimate["parts"].values())
    assert estimate["overhead_bytes"] > estimate["peak_bytes"]
    assert "assumed" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"model": "/no/such/config.json"}, "There is no /no/such"),
        ({"batch_size": 0}, "--batch-size"),
        ({"nproc": 0}, "-n"),
        ({"dtype": "fp8"}, "fp8"),
        ({"quantize": "4bit"}, "--lora-r"),
        ({"lora_targets": "q_proj"}, "--lora-r"),
        ({"gpu_memory": "big"}, "big"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(arguments, complaint):
    with pytest.raises(NbdistError, match=complaint):
        nbdist.estimate(**{"model": "some/model", **arguments})


@pytest.mark.parametrize(
    ("card", "answer"), [(24, "It fits"), (21, "With overhead"), (16, "does not fit")]
)
def test_the_answer_allows_for_overhead_and_labels_arithmetic(card, answer):
    sizes = {"nproc": 1, "batch_size": 1, "seq_len": 8, "lora_r": 8}
    workload = Workload(model="<b>", device="cuda", dtype="bf16", quantize="4bit", **sizes)
    estimate = Estimate(workload, Peak({"activations": 20 * GIB}, "backward", 9, 9), card * GIB)
    assert answer in estimate_text(estimate) and "by arithmetic" in estimate_text(estimate)
    assert "&lt;b&gt;" in estimate_html(estimate)
