from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from nbdist.errors import RankError
from nbdist.operations.memory import memory_report
from nbdist.protocol.program import Watch
from nbdist.protocol.trials import Usage
from nbdist.rank.memory import cuda
from tests.integration.memory.trained import MIB
from tests.unit.diagnose.live.figures import adds_up

GIB = 2**30


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_counting_changes_no_loss_and_the_limit_is_exact(trainings, wrapper):
    cluster = trainings.cluster
    trainings.run(wrapper)
    losses = cluster.eval("losses")
    assert cluster.state.ranks[0].memory.allocated is None  # nobody asked for the counter

    trainings.run(wrapper, track_memory=True)
    assert cluster.eval("losses") == losses
    first = cluster.ask("trial_usage", Usage)[0]
    assert len(first.profile) > 100

    assert trainings.run(wrapper, limit=first.peak).outcome == "ok"
    again = Usage(first.peak, first.peak, first.profile, requested=first.requested)
    assert cluster.ask("trial_usage", Usage) == {0: again, 1: again}
    assert trainings.run(wrapper, limit=first.peak - 1).cause == "device-oom"


def test_one_rank_can_be_smaller(trainings):
    verdict = trainings.run(batch=2048, limit={1: 12 * MIB})
    assert (verdict.cause, verdict.ranks) == ("device-oom", [1])
    assert [rank.memory.limit for rank in trainings.cluster.state.ranks] == [None, 12 * MIB]


def test_the_limit_holds_in_cells_and_not_in_workers(trainings):
    cluster = trainings.cluster
    trainings.run(limit=16 * MIB)
    before = memory_report(cluster).ranks[0].now.total
    for tensor in ("torch.ones(10**12)", "torch.ones(2**12, 1) + torch.ones(2**12)"):
        with pytest.raises(RankError, match=r"OutOfMemoryError: CPU out of memory\. .* tensor byt"):
            cluster.eval(tensor)
    assert memory_report(cluster).ranks[0].now.total == before

    loader = "torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: {})"
    in_worker = loader.format("torch.ones(2**23).numel()")
    assert cluster.eval(f"list({in_worker})", [0]) == [[2**23]]


def test_accelerate_finds_a_batch_size_under_the_limit(trainings):
    trainings.run(limit=16 * MIB)
    code = """
from accelerate.utils import find_executable_batch_size
find_executable_batch_size(lambda n: len(torch.ones(n, 2**18)), 20)()
"""
    (found,) = trainings.cluster.eval(code, [0])
    assert 4 < found < 16


def test_compiled_code_runs_eagerly_and_is_counted(trainings):
    trainings.run(limit=16 * MIB)
    double = "torch.compile(lambda x: x.repeat({}), fullgraph=True)(torch.ones(2**18)).numel()"
    assert trainings.cluster.eval(double.format(2), [0]) == [2**19]
    with pytest.raises(RankError, match="out of memory"):
        trainings.cluster.eval(double.format(32), [0])
    assert any("torch.compile is off" in notice for notice in trainings.cluster.state.notices)


class StandInCuda:
    """What `Uptake` needs of `torch.cuda`, with a record of the GPUs that got a context."""

    def __init__(self, count):
        self.count, self.current, self.fractions, self.reserved = count, 0, {}, {}

    def is_initialized(self):
        return True

    def device_count(self):
        return self.count

    def current_device(self):
        return self.current

    def memory_reserved(self, index):
        return self.reserved.get(index, 0)

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=48 * GIB)

    def device(self, index):
        return nullcontext()

    def set_per_process_memory_fraction(self, fraction, index):
        self.fractions[index] = fraction

    def _lazy_call(self, call):
        self.start = call


@pytest.mark.parametrize(
    ("count", "chosen", "used", "limited"),
    [(1, None, None, 0), (4, 2, None, 2), (4, None, 3, 3), (4, None, None, None)],
)
def test_only_the_gpu_that_the_script_takes_is_limited(monkeypatch, count, chosen, used, limited):
    gpus, patches = StandInCuda(count), {}
    monkeypatch.setattr(cuda, "sys", SimpleNamespace(modules={"torch.cuda": gpus}))
    monkeypatch.setattr(cuda, "started_cuda", lambda: gpus)
    monkeypatch.setattr("nbdist.rank.introspect.cuda.started_cuda", lambda: gpus)
    rank = SimpleNamespace(
        connected=True,
        plan=SimpleNamespace(watch=Watch(memory_limit=24 * GIB)),
        patch=lambda _, name, around, __: patches.update({name: around}),
        imports=SimpleNamespace(when_imported=lambda _, use, __: use(SimpleNamespace(cuda=gpus))),
    )
    uptake = cuda.DeviceSetup(rank)
    assert not gpus.fractions
    gpus.start()
    if chosen is not None:
        patches["set_device"](lambda index: setattr(gpus, "current", index), chosen)
    gpus.reserved = {used: GIB}
    uptake.catch_up()
    assert gpus.fractions == ({} if limited is None else {limited: 0.5})


@pytest.mark.gpu(count=2)
def test_the_allocator_keeps_the_limit(trainings_on):
    trainings = trainings_on("cuda")
    assert trainings.run(batch=8, limit=128 * MIB).outcome == "ok"
    verdict = trainings.run(batch=24_000, limit={1: 128 * MIB})
    trainings.cluster.release()
    assert (verdict.cause, verdict.ranks) == ("device-oom", [1])
    assert "128 MiB limit" in verdict.summary
    assert adds_up(verdict.summary)
