"""Out-of-memory verdicts on GPUs, from notes and NVML samples that are written out here."""

import pytest
from msgspec.structs import replace

from nbdist import explain
from nbdist.diagnose.live.failures import failure_verdict
from nbdist.diagnose.shared.memory import beside_tensors
from nbdist.protocol import events as ev
from nbdist.protocol.evidence import error_key
from nbdist.protocol.memory import Allocator, Breakdown, ModelFootprint, OutOfMemory
from nbdist.protocol.records import KERNEL, Gpu, GpuProcess, RankMemory
from nbdist.protocol.trials import BatchSize
from tests.unit.diagnose.live.figures import adds_up
from tests.unit.views.runs import GIB, complete, fail, sample, send, started

TOTAL = 48
DRIVER = "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"


def gib(count):
    return int(count * GIB)


def gpu(index, *processes, used=None):
    used = sum(process.used for process in processes) if used is None else gib(used)
    free = gib(TOTAL) - used
    return Gpu(index, f"GPU-{index}", "A6000", gib(TOTAL), used, free, processes=processes)


def ours(rank, held):
    return GpuProcess(1000 + rank, gib(held), "python train.py", rank)


def allocator_error(wanted, free, allocated, unused=0.1):
    return (
        f"CUDA out of memory. Tried to allocate {wanted:.2f} GiB. GPU 0 has a total capacity of "
        f"{TOTAL:.2f} GiB of which {free * 1024:.2f} MiB is free. Of the allocated memory "
        f"{allocated:.2f} GiB is allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch "
        "but unallocated. If reserved but unallocated memory is large try setting ..."
    )


def judge(message, now, *, before=None, held=(), weights=7, stage="first_forward", **more):
    """Rank 0 of 2 fails on GPU 0. `held` is its allocated and reserved GiB."""
    state = started(device="cuda")
    sample(state, GIB, before or [gpu(0), gpu(1)])
    if stage == "first_forward":
        complete(state, "model_load")
    kind = "RuntimeError" if message == DRIVER else "OutOfMemoryError"
    if held:
        allocated, reserved = map(gib, held)
        memory = RankMemory(None, "GPU-0", allocated, reserved, limit=more.get("limit"))
        send(state, ev.RankStatus(None, 0, memory), to=[0])
        loaded = min(gib(weights), allocated)
        parts = {"trainable parameters": loaded, "activations and temporaries": allocated - loaded}
        build = ModelFootprint(gib(weights), 0, gib(weights), 2, 32, GIB, False, False, False)
        torch = Allocator("GPU-0", allocated, reserved, 0, more.get("expandable", False))
        note = OutOfMemory(
            Breakdown(stage, parts), build, None, torch, about=error_key(kind, message)
        )
        send(state, note, to=[0])
    if "peer" in more:
        send(state, ev.RankStatus(None, 0, more["peer"]), to=[1])
    if "before_failing" in more:
        more["before_failing"](state)
    fail(state, 0, kind, message, stage)
    sample(state, GIB, now)
    return failure_verdict(state)


def advice(verdict):
    return " ".join(verdict.fixes)


@pytest.mark.parametrize(
    "listed",
    [[ours(0, 47.5)], [GpuProcess(77001, gib(47.5))], []],
    ids=["on a host", "in a container", "under WSL"],
)
def test_the_runs_own_tensors(listed):
    now = [gpu(0, *listed, used=47.5), gpu(1)]
    verdict = judge(allocator_error(2, 0.5, 46.5), now, held=(46.5, 46.6))
    assert (verdict.cause, verdict.confidence) == ("device-oom", "proven")
    assert "2.0 GiB more with 512 MiB free. Of the 48.0 GiB of GPU 0, " in verdict.summary
    assert "tensors took 46.5 GiB, cache 102 MiB and context " in verdict.summary
    assert adds_up(verdict.summary)
    assert verdict.fixes[0].startswith("Halve the batch size")
    assert "saves about 20.8 GiB" in verdict.fixes[0]


def test_weights_that_do_not_fit():
    message, now = allocator_error(1, 0.5, 47), [gpu(0, ours(0, 47.5))]
    verdict = judge(message, now, held=(47, 47.1), weights=60, stage="model_load")
    assert "The weights alone need 60.0 GiB" in verdict.summary
    assert "Halve" not in advice(verdict)


@pytest.mark.parametrize("expandable", [False, True])
def test_fragmentation(expandable):
    message, now = allocator_error(2, 0.5, 35, unused=12), [gpu(0, ours(0, 47.5))]
    verdict = judge(message, now, held=(35, 47), expandable=expandable)
    assert verdict.cause == "device-oom"
    assert "fragmentation" in verdict.summary
    assert ("expandable_segments:True" in advice(verdict)) != expandable
    assert "12.0 GiB" in advice(verdict)


def test_fragmentation_is_not_the_cause_if_the_model_would_not_fit_anyway():
    message, now = allocator_error(2, 0.5, 35, unused=12), [gpu(0, ours(0, 47.5))]
    verdict = judge(message, now, held=(35, 47), weights=20)
    assert "optimizer state alone need 80.0 GiB" in verdict.summary


@pytest.mark.parametrize("command", ["python serve.py", None])
@pytest.mark.parametrize("still_there", [True, False])
def test_another_process(command, still_there):
    server = GpuProcess(8812, gib(33), command)
    me = ours(0, 14.5) if command else GpuProcess(77001, gib(14.5))
    now = [gpu(0, me, *[server] * still_there), gpu(1, ours(1, 14))]
    before = [gpu(0, server), gpu(1)]
    verdict = judge(allocator_error(1, 0.5, 14), now, before=before, held=(14, 14.1))
    assert (verdict.cause, verdict.confidence, verdict.ranks) == ("gpu-occupied", "proven", [0])
    assert "another process holds 33.0 GiB of GPU 0" in verdict.summary
    assert any("8812" in line and "before the launch" in line for line in verdict.evidence)
    assert "`-n 1 --env CUDA_VISIBLE_DEVICES=1`" in verdict.fixes[0]
    assert "77001" not in advice(verdict)
    assert "A smaller batch will not fix this" in advice(verdict)  # 28 GiB whatever the batch
    assert "Halve" not in advice(verdict)


def test_a_neighbour_is_not_to_blame_for_the_limit():
    now = [gpu(0, ours(0, 10.5), GpuProcess(8812, gib(20), "python serve.py"))]
    verdict = judge(allocator_error(1, 17.5, 9.8), now, held=(9.8, 9.9), weights=1, limit=gib(10))
    assert verdict.cause == "device-oom"
    assert "Of the 10.0 GiB limit, tensors took 9.8 GiB and cache 102 MiB." in verdict.summary
    assert adds_up(verdict.summary)


def crowded(peer=lambda state: None, command="python serve.py"):
    """Activations fill what a neighbour leaves of GPU 0."""
    now = [gpu(0, ours(0, 20.5), GpuProcess(8812, gib(27), command)), gpu(1)]
    message = allocator_error(2, 0.5, 19.9)
    return judge(message, now, before=now, held=(19.9, 20), weights=1, before_failing=peer)


def test_a_batch_that_nobody_has_seen_fit_may_be_too_large():
    verdict = crowded()
    assert (verdict.cause, verdict.confidence) == ("gpu-occupied", "likely")
    assert "will not fix this" not in advice(verdict)
    assert "lower the batch size" in advice(verdict)
    assert adds_up(verdict.evidence[0])


def test_a_batch_that_fits_another_ranks_gpu_proves_the_neighbour_guilty():
    def peer(state):
        complete(state, "first_backward", to=[1])
        send(
            state, ev.RankStatus(None, 0, RankMemory(None, "GPU-1", GIB, gib(31), gib(30))), to=[1]
        )

    verdict = crowded(peer)
    assert (verdict.cause, verdict.confidence) == ("gpu-occupied", "proven")


def test_a_batch_that_fits_no_empty_gpu_is_not_blamed_on_the_neighbour():
    verdict = crowded(lambda state: fail(state, 1, "OutOfMemoryError", allocator_error(2, 1, 46.4)))
    assert (verdict.cause, sorted(verdict.ranks), verdict.also) == ("device-oom", [0, 1], [])
    assert "8812" not in advice(verdict)


def test_the_notebooks_kernel_is_called_that_and_is_not_to_be_killed():
    verdict = crowded(command=KERNEL)
    assert "because this notebook's kernel holds 27.0 GiB" in verdict.summary
    assert "Restart this notebook's kernel" in advice(verdict)
    assert "8812" not in advice(verdict)


def test_a_host_pid_that_also_exists_here_is_still_our_rank():
    server, me = GpuProcess(8812, gib(33), "bash"), GpuProcess(77, gib(14.5), "jupyter-lab")
    now, before = [gpu(0, me, server)], [gpu(0, server)]
    verdict = judge(allocator_error(1, 0.5, 14), now, before=before, held=(14, 14.1))
    assert "Wait for pid 8812 to end" in advice(verdict)
    assert not any("bash" in line or "jupyter" in line for line in verdict.evidence)


@pytest.mark.parametrize("hidden", [False, True])
def test_ranks_piling_on_gpu_0(hidden):
    listed = [ours(0, 23.5), ours(1, 24)]
    if hidden:
        listed = [GpuProcess(77000 + process.rank, process.used) for process in listed]
    peer = RankMemory(None, "GPU-0", gib(23.4), gib(23.5))
    now = [gpu(0, *listed), gpu(1)]
    verdict = judge(allocator_error(1, 0.5, 23), now, held=(23, 23.1), peer=peer)
    assert (verdict.cause, verdict.ranks) == ("gpu-occupied", [1])
    assert "shared GPU 0 with rank" in verdict.summary
    assert "set_device(local_rank)" in advice(verdict)
    assert "frees 24.0 GiB" in advice(verdict)


def test_ranks_that_share_a_gpu_on_purpose_run_out_of_their_own_memory():
    def sharing(state):
        state.shares_gpus = True

    now, peer = [gpu(0, ours(0, 23.5), ours(1, 24))], RankMemory(None, "GPU-0", GIB, gib(23.5))
    message = allocator_error(1, 0.5, 23)
    verdict = judge(message, now, held=(23, 23.1), weights=1, peer=peer, before_failing=sharing)
    assert (verdict.cause, verdict.ranks) == ("device-oom", [0])
    assert "the ranks that share it 24.0 GiB" in verdict.summary
    assert adds_up(verdict.summary)
    assert verdict.fixes[0].startswith("Halve the batch size")


def test_the_driver_refuses_a_context_on_a_full_gpu():
    full = [gpu(0, GpuProcess(8812, gib(47.9), "python serve.py")), gpu(1)]
    verdict = judge(DRIVER, full, before=full, stage="startup")
    assert (verdict.cause, verdict.confidence) == ("gpu-occupied", "proven")
    assert "CUDA driver refused" in verdict.evidence[0]
    assert "pid 8812" in advice(verdict)


@pytest.mark.parametrize(
    ("candidates", "confidence"), [("1", "proven"), ("102", "proven"), ("1023", "likely")]
)
def test_the_gpu_that_refused_is_blamed_and_not_the_fullest(candidates, confidence):
    state = started(device="cuda")
    held = [gpu(1, GpuProcess(11, gib(47.8), "a")), gpu(3, GpuProcess(33, gib(47.9), "b"))]
    sample(state, GIB, [gpu(0), held[0], gpu(2), held[1]])
    build = ModelFootprint(0, 0, 0, None, 0, 0, False, False, False)
    note = OutOfMemory(Breakdown("startup", {}), build, about=error_key("RuntimeError", DRIVER))
    send(state, replace(note, candidates=tuple(f"GPU-{index}" for index in candidates)), to=[1])
    fail(state, 1, "RuntimeError", DRIVER, "startup")
    verdict = failure_verdict(state)
    assert (verdict.ranks, verdict.confidence) == ([1], confidence)
    assert verdict.summary.endswith("of GPU 1.")
    assert "pid 11 " in advice(verdict)
    assert "33" not in advice(verdict)


def test_the_driver_refuses_because_torch_has_it_all():
    verdict = judge(DRIVER, [gpu(0, ours(0, 47.9))], held=(41, 47))
    assert verdict.cause == "device-oom"
    assert "empty_cache()` before this line gives them up to 6.0 GiB" in verdict.fixes[0]


def test_the_driver_refuses_and_nvml_is_silent():
    verdict = judge(DRIVER, [], stage="startup")
    assert (verdict.cause, verdict.confidence) == ("gpu-occupied", "likely")


def test_the_rest_of_a_gpu_adds_up():
    state, torch = started(device="cuda"), Allocator("GPU-0", gib(10), gib(13), gib(1), False)
    assert beside_tensors(state, state.ranks[0], torch)["context"] is None
    sample(state, GIB, [gpu(0, ours(0, 13.5), GpuProcess(8812, gib(20), "serve"))])
    rest = {"cache": 3, "context": 0.5, "other processes": 20, "free": 14.5}
    assert beside_tensors(state, state.ranks[0], torch) == {
        name: gib(count) for name, count in {**rest, "all of the GPU": TOTAL}.items()
    }


@pytest.mark.parametrize(
    ("others", "cause"), [(5, "device-oom"), (12, "gpu-occupied"), (30, "gpu-occupied")]
)
def test_one_error_has_one_cause_live_and_in_a_log(others, cause):
    allocated = TOTAL - others - 1
    message = allocator_error(1, 0.4, allocated)
    now = [gpu(0, ours(0, allocated + 0.6), GpuProcess(7, gib(others), "python other.py")), gpu(1)]
    live = judge(message, now, held=(allocated, allocated + 0.1))
    assert live.cause == explain(text=f"torch.OutOfMemoryError: {message}").cause == cause


@pytest.mark.parametrize(
    ("batch", "step", "advice_ends"),
    [
        (8, 1, "`%dist_bisect micro_batch=1..8` finds the largest that fits."),
        (8, 4, "`%dist_bisect micro_batch=1..8 --steps 5` finds the largest that fits."),
        (8, 900, "at this point."),
        (1, 0, "at this point."),
    ],
)
def test_the_search_offered_is_one_that_can_find_something(batch, step, advice_ends):
    def at_step(state):
        send(state, BatchSize("micro_batch", batch), to=[0])
        send(state, ev.RankStatus(None, step, state.ranks[0].memory), to=[0])

    message, now = allocator_error(2, 0.5, 46.5), [gpu(0, ours(0, 47.5))]
    fix = judge(message, now, held=(46.5, 46.6), before_failing=at_step).fixes[0]
    assert fix.endswith(advice_ends)
    assert fix.startswith("Halve the batch") == (batch > 1)


@pytest.mark.parametrize(
    ("wanted", "unused", "fragmented"), [(2, 12, True), (14, 12, True), (2, 1, False)]
)
def test_fragmentation_is_named_live_and_in_a_log(wanted, unused, fragmented):
    message, now = allocator_error(wanted, 0.5, 47 - unused, unused), [gpu(0, ours(0, 47.5))]
    live = judge(message, now, held=(47 - unused, 47))
    for verdict in (live, explain(text=f"torch.OutOfMemoryError: {message}")):
        assert ("fragmentation" in advice(verdict)) == fragmented


@pytest.mark.parametrize(
    ("innermost", "in_optimizer"),
    [("optim/adam.py:_multi_tensor_adam", True), ("nn/modules/linear.py:forward", False)],
    ids=["its own tensors", "in a closure"],
)
def test_a_log_of_the_optimizer_step_gets_advice_on_that(innermost, in_optimizer):
    places = [place.split(":") for place in ("optim/optimizer.py:wrapper", innermost)]
    stack = [
        f'  File "/env/site-packages/torch/{file}", line 9, in {name}' for file, name in places
    ]
    error = f"torch.OutOfMemoryError: {allocator_error(1, 0.5, 47)}"
    verdict = explain(text="\n".join(["Traceback (most recent call last):", *stack, error]))
    assert ("fused=True" in advice(verdict)) == in_optimizer
    assert ("checkpointing" in advice(verdict)) != in_optimizer
