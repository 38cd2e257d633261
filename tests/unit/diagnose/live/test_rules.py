"""The rules for faults that CPU ranks cannot show, on notes that are fed by hand."""

import signal

import pytest

from nbdist.protocol import events as ev
from nbdist.protocol.evidence import (
    FreeSpace,
    ModelFacts,
    Operands,
    RankSettings,
    RendezvousArgs,
    TensorFacts,
    ThreadDevice,
    WorkerDeath,
)
from nbdist.protocol.verdict import Verdict
from tests.unit.diagnose.live.fed import LINE, cuda, fail, judged, run_of, tell, told

ASSERT = "CUDA error: device-side assert triggered"
DUPLICATE = "NCCL error: Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"


def weight(name, device="cuda:0", dtype="float32"):
    return TensorFacts(name, (4, 4), dtype, device, parameter=True, requires_grad=True)


def model(*samples, **facts):
    return ModelFacts("Llama", 32, 32, samples, facts.pop("tables", {}), **facts)


def test_ranks_beyond_the_last_gpu_are_too_many():
    state = run_of(4)
    for rank in (3, 2):
        fail(state, rank, "CUDA error: invalid device ordinal", cuda(rank, ranks=4))
    verdict = judged(state)
    assert (verdict.cause, verdict.ranks) == ("too-many-ranks", [3, 2])
    assert "-n 2" in verdict.fixes[0]


def test_ranks_that_share_the_only_gpu_are_too_many_rather_than_unbound():
    state = run_of(2)
    for rank in (0, 1):
        fail(state, rank, DUPLICATE, cuda(rank, count=1))
    assert (judged(state).cause, judged(state).ranks) == ("too-many-ranks", [1])


def test_the_thread_that_never_set_its_device_is_named():
    state = run_of(2)
    tell(state, 0, ThreadDevice("MainThread", 0, 0, 0, 2, LINE))
    tell(state, 1, ThreadDevice("MainThread", 1, 1, 1, 2, LINE))
    tell(state, 1, ThreadDevice("asyncio_0", 0, 0, 1, 2, LINE))
    for rank in (0, 1):
        fail(state, rank, DUPLICATE, cuda(rank))
    verdict = judged(state)
    assert (verdict.cause, verdict.ranks) == ("device-not-bound", [1])
    assert "at the start of 'asyncio_0'" in verdict.fixes[0]


def test_a_fixed_device_names_the_tensor():
    state = run_of(2)
    mask = TensorFacts("mask", (4,), "float32", "cuda:0")
    message = "Expected all tensors to be on the same device, but found at least two devices, "
    operands = Operands(None, (weight("fc.weight", "cuda:1"), mask))
    fail(state, 1, message + "cuda:1 and cuda:0!", operands, cuda(1, current=1))
    assert judged(state).cause == "device-not-bound"
    assert "`mask` on cuda:0" in judged(state).summary
    assert "Replace the fixed cuda:0" in judged(state).fixes[0]


def test_a_device_map_explains_tensors_on_two_gpus():
    state = run_of(2)
    spread = model(weight("embed.weight"), weight("head.weight", "cuda:1"), device_map=("0", "1"))
    fail(state, 1, "but found at least two devices, cuda:1 and cuda:0!", spread, cuda(1))
    assert judged(state).cause == "device-map-with-ddp"
    assert "`head.weight` is float32 [4, 4] on cuda:1" in judged(state).evidence


def test_a_device_side_assert_is_read_from_the_output_and_offers_a_restart():
    state = run_of(2)
    tell(state, 1, ev.Output("Indexing.cu:1: Assertion `srcIndex < srcSelectDimSize` failed.\n"))
    tables = model(tables={"embed_tokens": 32000}, tokens=32001)
    fail(state, 1, ASSERT, tables, cuda(1, sticky=True), kind="AcceleratorError")
    verdict = judged(state)
    assert (verdict.cause, verdict.confidence) == ("index-out-of-range", "likely")
    assert {"`embed_tokens` has 32000 rows", "The tokenizer has 32001 tokens"} < {*verdict.evidence}
    assert "`%dist_restart first_forward --env CUDA_LAUNCH_BLOCKING=1`" in verdict.fixes[0]


def test_a_device_side_assert_about_nan_is_not_an_index():
    state = run_of(1)
    printed = "Assertion `probability tensor contains either `inf`, `nan` or element < 0` failed.\n"
    tell(state, 0, ev.Output(printed))
    fail(state, 0, ASSERT, cuda(0, sticky=True), stage="generate")
    assert judged(state).cause == "non-finite"


@pytest.mark.parametrize("blocking", [False, True])
def test_the_restart_is_offered_only_while_launches_do_not_block(blocking):
    state = run_of(1)
    message = "CUDA error: an illegal memory access was encountered"
    fail(state, 0, message, cuda(0, sticky=True, blocking=blocking), stage="training")
    verdict = judged(state)
    assert verdict.cause == "native-crash"
    assert "until it is restarted" in told(verdict)
    assert ("`%dist_restart --env CUDA_LAUNCH_BLOCKING=1`" in told(verdict)) != blocking


def test_a_fork_after_cuda_names_the_fork():
    state = run_of(1)
    message = (
        "Caught in DataLoader worker process 0. Cannot re-initialize CUDA in forked subprocess"
    )
    fail(state, 0, message, cuda(0, forked_at=LINE))
    assert judged(state).cause == "fork-after-cuda"
    assert "forked at train.py:41" in told(judged(state))


def test_an_old_gpu_is_set_against_the_build():
    state = run_of(1)
    message = "CUDA error: no kernel image is available for execution on the device"
    fail(state, 0, message, cuda(0, capability="6.0", architectures=("sm_70", "sm_80")))
    assert judged(state).cause == "arch-unsupported"
    assert "6.0" in judged(state).summary
    assert "sm_70, sm_80" in told(judged(state))


def test_unscaling_names_a_trainable_half_parameter():
    state = run_of(1)
    halves = model(weight("lora_A.weight", dtype="float16"))
    fail(state, 0, "Attempting to unscale FP16 gradients.", halves, kind="ValueError")
    assert judged(state).cause == "dtype-mismatch"
    assert "`lora_A.weight` is float16" in told(judged(state))


def test_the_machine_check_names_the_fault_beneath_a_complaint_about_bf16():
    state = run_of(2)
    fail(state, 0, "Your setup doesn't support bf16/gpu.", cuda(0, count=0), kind="ValueError")
    assert judged(state).cause == "no-gpu-visible"
    broken = Verdict(
        outcome="suspect",
        cause="driver-unavailable",
        summary="cuInit gives 999.",
        fixes=["Reboot."],
    )
    state.warnings = [broken]
    verdict = judged(state)
    assert (verdict.cause, verdict.fixes) == ("driver-unavailable", ["Reboot."])
    assert "cuInit gives 999." in told(verdict)


def test_the_machine_check_does_not_explain_an_ordinary_error():
    state = run_of(1)
    state.warnings = [Verdict(outcome="suspect", cause="shm-exhausted", summary="It is small.")]
    fail(state, 0, "'lr'", kind="KeyError")
    assert judged(state).cause == "user-error"


@pytest.mark.parametrize(
    ("oom_kill", "available", "cause", "confidence"),
    [
        ("the count rose", 500, "host-oom", "proven"),
        (None, 10, "host-oom", "likely"),
        (None, 500, "external-signal", "likely"),
    ],
)
def test_the_oom_killer_is_blamed_only_with_evidence(oom_kill, available, cause, confidence):
    state = run_of(2)
    state.apply(ev.Sampled(1000, available, {1: 400}), 1)
    tell(state, 1, ev.Exited(-signal.SIGKILL, oom_kill=oom_kill))
    verdict = judged(state)
    assert (verdict.cause, verdict.confidence, verdict.ranks) == (cause, confidence, [1])


@pytest.mark.parametrize(("oom_kill", "cause"), [(True, "host-oom"), (False, "external-signal")])
def test_so_it_is_for_a_worker(oom_kill, cause):
    state, message = run_of(1), "DataLoader worker (pid 7) is killed by signal: Killed."
    fail(state, 0, message, WorkerDeath(message, None, oom_kill))
    assert judged(state).cause == cause


def test_full_shared_memory_is_measured():
    state = run_of(1)
    message = "unable to write to file </torch_1_2>: No space left on device (28)"
    fail(state, 0, message, FreeSpace("/dev/shm", 0, 64 * 2**20))
    assert (judged(state).cause, judged(state).confidence) == ("shm-exhausted", "proven")
    assert "/dev/shm has 0 B free of 64.0 MiB" in judged(state).evidence


def with_settings(*values):
    state = run_of(len(values))
    for rank, own in enumerate(values):
        tell(state, rank, RankSettings(own, True, LINE))
    return state


def test_a_variable_that_must_agree_explains_a_failure_of_nccl_on_another_rank():
    state = with_settings({}, {}, {"NCCL_CUMEM_ENABLE": "0"})
    fail(state, 0, "NCCL error: unhandled cuda error. Cuda failure 'invalid argument'")
    verdict = judged(state)
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "env-mismatch", [2])


@pytest.mark.parametrize(
    "odd",
    [{"NCCL_DEBUG": "INFO"}, {"NCCL_P2P_DISABLE": "0"}, {"transformers version": "4.51.0"}],
)
def test_a_harmless_difference_accuses_nobody(odd):
    assert judged(with_settings({}, odd)) is None


def test_any_difference_is_evidence_beside_a_failure():
    state = with_settings({"peft version": "0.15"}, {"peft version": "0.17"})
    fail(state, 0, "'lr'", kind="KeyError")
    assert judged(state).cause == "user-error"
    assert "peft version is '0.15' on rank 0, '0.17' on rank 1" in told(judged(state))


def meeting(state, rank, **given):
    facts = {"host": "127.0.0.1", "port": 7000, "launcher_port": 7000, "client_only": True} | given
    tell(
        state,
        rank,
        ev.StageBegan("init_process_group"),
        RendezvousArgs(rank, 2, "init_method", **facts),
    )


def test_a_master_on_another_machine_cannot_serve_a_run_on_one():
    state = run_of(2)
    meeting(state, 0, host="master", local=False)
    assert judged(state) is None  # rank 1 may yet start a store
    meeting(state, 1, host="master", local=False)
    assert (judged(state).cause, judged(state).ranks) == ("rendezvous-failed", [0, 1])


def test_a_stranger_on_the_port_gets_time_to_prove_a_store():
    state = run_of(2)
    for rank in (0, 1):
        meeting(state, rank, port=8888, listener="pid 9 (jupyter-lab)")
    assert judged(state) is None
    state.now += 60
    assert judged(state).cause == "port-in-use"
    assert "jupyter-lab" in judged(state).summary


def test_a_store_that_rank_0_will_serve_is_no_fault():
    state = run_of(2)
    for rank in (0, 1):
        meeting(state, rank, port=8888, client_only=False)
    state.now += 60
    assert judged(state) is None
