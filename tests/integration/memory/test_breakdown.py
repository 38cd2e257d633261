import pickle

import pytest

from nbdist.errors import NbdistError
from nbdist.operations.memory import memory_report, save_snapshots
from nbdist.views.memory.breakdown import groups_of, memory_html, memory_text
from nbdist.views.memory.figures import memory_figures
from tests.integration.memory.trained import LAYER_BYTES, LAYERS, WIDTH
from tests.support import marked_line

WEIGHTS = LAYERS * LAYER_BYTES
WORKSPACES = "workspaces and rounding"


def test_the_parts_are_what_arithmetic_gives_and_add_up(either, device):
    report = either.report(batch=1024, twist="frozen")
    own, trainable = report.ranks[0], WEIGHTS - LAYER_BYTES
    counters = 4 * 2 * (LAYERS - 1)  # AdamW's step, for each weight and bias
    if device == "cuda":
        counters = 0  # they are on the host
    tensors = {part: size for part, size in own.now.parts.items() if part != WORKSPACES}
    assert tensors == {
        "frozen parameters": LAYER_BYTES,
        "trainable parameters": trainable,
        "optimizer state": 2 * trainable + counters,
        "DDP and FSDP buffers": trainable,
    }
    memory = either.cluster.state.ranks[0].memory
    assert (own.now.total, own.peak.total) == (memory.allocated, memory.peak)
    assert sum(holding.size for holding in own.peak.holdings) == own.peak.total
    stages = {stage.position: stage for stage in own.stages}
    assert stages["first_backward"].of("gradients") == trainable
    assert stages["first_forward"].of("activations") >= 2 * (LAYERS - 1) * 1024 * WIDTH * 4

    largest = own.peak.largest[0]
    assert (largest.part, largest.shape) == ("activations", (1024, WIDTH))
    assert largest.made_at.line == marked_line(either.script, "# <- forward")
    assert own.growth is None

    text = memory_text(report)
    assert "ranks 0-1 now" in text
    assert "output = model(" in text
    assert "# &lt;- forward" in memory_html(report)
    bars, treemap = (figure["data"] for figure, _ in memory_figures(groups_of(report)))
    assert sum(part["y"][-1] for part in bars) * 2**20 == pytest.approx(own.peak.total)
    assert treemap[0]["values"][0] == own.peak.total
    assert "Sequential" in treemap[0]["labels"]


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_a_shard_is_the_parameters_and_the_gathered_copy_is_not(either, wrapper):
    own = either.report(wrapper).ranks[1]
    forward = next(stage for stage in own.stages if stage.position == "first_forward")
    for held in (own.now, own.peak, forward):
        assert held.of("trainable parameters") == WEIGHTS // 2
    assert own.now.of("DDP and FSDP buffers") == 0


def test_without_tracking_it_gives_what_python_can_see(either):
    report = either.report(track_memory=False)
    own = report.ranks[0]
    assert own.now.of("trainable parameters") == WEIGHTS
    assert own.now.of("optimizer state") >= 2 * WEIGHTS
    assert own.now.of("DDP and FSDP buffers") == WEIGHTS
    assert own.now.of("other tensors", "activations and temporaries") < LAYER_BYTES
    assert own.peak is None
    assert "--track-memory" in memory_text(report)


def test_the_cpu_has_no_snapshot(trainings):
    with pytest.raises(NbdistError, match="these ranks are on CPU"):
        save_snapshots(trainings.cluster, trainings.script.with_name("snapshot"), None)


@pytest.mark.parametrize("twist", ["history", "cat", "graph"])
def test_growth_names_the_line_that_keeps_it(either, twist):
    report = either.report("ddp", 256, twist)
    growth = report.ranks[0].growth
    assert growth.kept_at.line == marked_line(either.script, f"# <- {twist}")
    assert growth.graph == (twist == "graph")
    if twist != "graph":
        assert growth.size / growth.steps == pytest.approx(256 * WIDTH * 4, rel=0.2)
    assert f"train.py:{growth.kept_at.line} keeps tensors" in memory_text(report)


def test_batches_that_get_longer_are_no_leak(either):
    assert either.report("ddp", 256, "longer").ranks[0].growth is None


@pytest.mark.gpu(count=2)
def test_without_tracking_cublas_workspaces_are_not_activations(trainings_on):
    trainings, found = trainings_on("cuda"), []
    for tracked in (True, False):
        trainings.run(batch=4096, track_memory=tracked)
        trainings.cluster.restart("first_forward")
        found.append(memory_report(trainings.cluster).ranks[0].now)
    trainings.cluster.release()
    counted, worked_out = found
    assert worked_out.of(WORKSPACES) == pytest.approx(counted.of(WORKSPACES), abs=2**21)
    assert worked_out.of("DDP and FSDP buffers") == WEIGHTS


@pytest.mark.gpu(count=2)
def test_a_gpu_adds_up_and_gives_a_snapshot(trainings_on, tmp_path):
    trainings = trainings_on("cuda")
    report = trainings.report()
    (file,) = save_snapshots(trainings.cluster, tmp_path / "snapshot.pickle", [1])
    trainings.cluster.release()
    own = report.ranks[1]
    assert own.now.of("trainable parameters") == WEIGHTS
    assert own.now.total == own.allocator.allocated
    *beside, whole = filter(lambda count: count is not None, report.beside[1].values())
    assert own.now.total + sum(beside) == whole
    assert any(pickle.loads(file.read_bytes())["device_traces"])
