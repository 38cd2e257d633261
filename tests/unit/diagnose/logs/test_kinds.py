"""Kinds of failure that come in many wordings, each in words that the catalogue does not list."""

import pytest

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.samples import traceback

FORWARD = "torch/nn/modules/module.py:_call_impl"
FSDP = "torch/distributed/fsdp/fully_sharded_data_parallel.py:forward"
ZERO = "deepspeed/runtime/zero/stage3.py:__init__"
BEYOND = "IndexError: index 9 is out of bounds for dimension 0 with size 4"
ON_DEVICES = (
    "ValueError: DistributedDataParallel device_ids and output_device arguments only work with "
    "single-device modules, but got device_ids [1], and module parameters {{{}}}."
)


def own_frame(function, source):
    return f'  File "data.py", line 7, in {function}\n    {source}\n'


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError: this kernel needs compute capability 9.0", "arch-unsupported"),
        ("AssertionError: FP8 takes a Hopper GPU", "arch-unsupported"),
        ("ValueError: This worker has no GPU available.", "no-gpu-visible"),
        ("RuntimeError: Could not find any CUDA devices.", "no-gpu-visible"),
        ("ValueError: Not enough GPUs for 8 shards", "too-many-ranks"),
        ("RuntimeError: Insufficient GPU memory for the cache", "device-oom"),
        ("ValueError: weights and scales need the same dtype", "dtype-mismatch"),
        ("CalledProcessError: Command '['/opt/bin/clang', 'a.c']' died", "extension-build-failed"),
        ("AttributeError: 'TinyConfig' object has no attribute 'rope'", "version-mismatch"),
        ("AttributeError: module 'collections' has no attribute 'Mapping'", "version-mismatch"),
        ("ValueError: no GPU count was given", "user-error"),
        ("FileNotFoundError: No such file or directory: 'runs/ sm_90/last.pt'", "user-error"),
        ("KeyError: 'no gpu.'", "user-error"),
        ("kernels.errors.TooLarge: the block does not fit", "user-error"),
        (ON_DEVICES.format("device(type='cpu')"), "user-error"),
        (ON_DEVICES.format("device(type='cpu'), device(type='cuda')"), "device-map-with-ddp"),
    ],
)
def test_reads_a_refusal_by_its_vocabulary(error, cause):
    verdict = explain(text=error)
    assert (verdict.cause, verdict.confidence) == (cause, "likely")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[E socket.cpp:9] [c10d] Something that no version has said yet.", None),
        ("[rank1]:[E704 12:10:01.5 ProcessGroupNCCL.cpp:9] [PG 0 Rank 1] Something new.", None),
        ("My.cu:9: block: [0,0,0], thread: [3,0,0] Assertion `width > 0` failed.", None),
        ("The actor is gone. Worker exit type: SYSTEM_ERROR", None),
        ("Process finished with exit code 1", None),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=7, MMU Fault", None),
        ("NVRM: Xid (PCI:0000:3b:00): 145, RLW Nonfatal", None),
        ("NVRM: Xid (PCI:0000:3b:00): 145, RLW Fatal", "gpu-hardware-fault"),
        ("[E ProcessGroupGloo.cpp:9] Rank 2 gave up.", None),
        ("[ 77.000001] python[42]: segfault at 0 ip 00007f sp 00007e error 4", "native-crash"),
        ("[ERROR] not enough GPUs for this job", "too-many-ranks"),
        ("  what():  the scales need the same dtype", "dtype-mismatch"),
        (
            "My.cu:9: block: [0,0,0], thread: [3,0,0] Assertion `row_index > 0`",
            "index-out-of-range",
        ),
        ("gpu7:1:2 [0] NCCL WARN NET/UCX could not make a worker", "nccl-transport"),
        ("worker 3 was killed by signal 11", "native-crash"),
        ("job.sh: line 4: torchrun: command not found", "user-error"),
        ("torchrun: error: unrecognized arguments: --gpus", "user-error"),
        ("2025-07-04 12:00:01 ERROR worker 2 has crashed", None),
        ("python: Pass.cpp:40: run(): Assertion `ready` failed.", None),
    ],
)
def test_a_failure_without_a_traceback_is_never_ok(line, cause):
    assert explain(text=line).cause == (cause or "insufficient-evidence")


@pytest.mark.parametrize(
    ("reason", "cause"),
    [("No space left on device", "shm-exhausted"), ("No such file", "nccl-transport")],
)
def test_shared_memory_is_exhausted_only_when_space_is_short(reason, cause):
    line = f"NCCL WARN Error while attaching to shared memory segment /dev/shm/n, error: {reason}"
    assert explain(text=line).cause == cause


@pytest.mark.parametrize(
    ("frames", "own", "cause"),
    [
        ([], own_frame("__getitem__", "return self.labels[index]"), "user-error"),
        ([], own_frame("main", "last = losses[9]"), "user-error"),
        ([], own_frame("main", "picked = logits.gather(1, ids)"), "index-out-of-range"),
        ([FORWARD], own_frame("forward", "x = self.table[ids]"), "index-out-of-range"),
    ],
)
def test_an_index_error_is_the_models_only_in_a_model_or_a_lookup(frames, own, cause):
    assert explain(text=traceback(own + BEYOND, *frames, rank=1)).cause == cause


def test_a_datasets_index_error_in_a_worker_is_the_users():
    caught = "IndexError: Caught IndexError in DataLoader worker process 0.\n"
    caught += "Original Traceback (most recent call last):\n"
    caught += own_frame("__getitem__", "return self.rows[index]")
    verdict = explain(text=traceback(caught + BEYOND, "torch/_utils.py:reraise", rank=1))
    assert (verdict.cause, verdict.ranks, verdict.location.line) == ("user-error", [1], 7)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("ValueError: 6 ranks is more than the number of GPUs here", "too-many-ranks"),
        ("RuntimeError: the device count is less than world_size", "too-many-ranks"),
        ("ValueError: the helper's device (cuda:4) is not available", "too-many-ranks"),
        ("ValueError: each rank's batch must be a multiple of the number of GPUs > 1", None),
        ("RuntimeError: this card does not support tf32", "arch-unsupported"),
        ("ValueError: this optimizer does not support bf16", None),
        ("AssertionError: the sampler needs CUDA.", "no-gpu-visible"),
        ("RuntimeError: the sampler needs CUDA 12.4", None),
        ("RuntimeError: the mask is on cuda:0, the rest on cuda:1", "device-not-bound"),
        ("RuntimeError: the masks on cuda:1 and cuda:1 differ in length", None),
        ("ValueError: port 4000 is in use", "port-in-use"),
        ("RuntimeError: unable to run nvcc", "extension-build-failed"),
        ("ValueError: the network has no trainable parameters", "no-trainable-grad"),
        ("ValueError: lora_target gate was not found", "lora-target-missing"),
        ("ValueError: label 9 exceeds the vocabulary", "index-out-of-range"),
        ("RuntimeError: the loss has diverged", "non-finite"),
        ("ValueError: cannot copy into a weight of torch.Size([0])", "sharded-param-access"),
        ("RuntimeError: the scale is Half but the input is Float", "dtype-mismatch"),
        ("RuntimeError: Float tensor 3 is Float but was changed in place", None),
        ("RuntimeError: Could not infer dtype of NoneType", None),
        ("TypeError: MyTrainer.log() takes 2 positional arguments, not 3", "version-mismatch"),
        ("TypeError: my_loss() takes 2 positional arguments, not 3", None),
        ("AssertionError: tinylib>=2.1 is required", "version-mismatch"),
        ("ValueError: not used by the HfArgumentParser: ['--no_cuda']", "version-mismatch"),
        ("ValueError: not used by the HfArgumentParser: ['--colour']", None),
        ("EOFError: Ran out of input", None),
        ("RuntimeError: The second stage failed with exit code 1", "insufficient-evidence"),
    ],
)
def test_words_count_only_in_the_right_company(error, cause):
    assert explain(text=error).cause == (cause or "user-error")


@pytest.mark.parametrize(
    ("error", "frame", "cause"),
    [
        ("shape '[8, 4]' is invalid for input of size 0", FSDP, "sharded-param-access"),
        ("expected a non-empty list of Tensors", ZERO, "no-trainable-grad"),
    ],
)
def test_an_everyday_error_means_more_under_sharding(error, frame, cause):
    assert explain(text=traceback(f"RuntimeError: {error}", frame)).cause == cause
    assert explain(text=traceback(f"RuntimeError: {error}", FORWARD)).cause == "user-error"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("CUDA error: device-side assert triggered", "index-out-of-range"),
        ("CUDA error: unknown error", "insufficient-evidence"),
    ],
)
def test_a_type_that_was_parted_from_its_message_is_no_user_error(message, cause):
    other_rank = '  File "train.py", line 12, in <module>\n    main()\n'
    log = traceback("RuntimeError: return call()", FORWARD) + other_rank + message
    assert explain(text=log).cause == cause


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            traceback("OSError: [Errno 28] No space", "multiprocessing/synchronize.py:__init__"),
            "shm-exhausted",
        ),
        (
            "NCCL WARN Call to shm_open failed : Permission denied\n"
            "NCCL WARN Error while creating shared memory segment nccl-shm-1",
            "nccl-transport",
        ),
        (
            traceback(
                f"RuntimeError: DefaultCPUAllocator: can't allocate memory: allocate {2**50} bytes",
                "torch/distributed/distributed_c10d.py:all_gather_object",
            ),
            "collective-mismatch",
        ),
        (traceback("ValueError: this device will not do"), "user-error"),
    ],
)
def test_telling_words_are_no_proof_when_the_circumstances_differ(log, cause):
    verdict = explain(text=log)
    assert (verdict.cause, verdict.confidence) == (cause, "likely")


@pytest.mark.parametrize(
    ("asker", "cause"), [([], "user-error"), (["peft/model.py:forward"], "version-mismatch")]
)
def test_a_missing_attribute_is_the_slip_of_whoever_asked_for_it(asker, cause):
    error = "AttributeError: 'Net' object has no attribute 'head'"
    log = traceback(error, *asker, "torch/nn/modules/module.py:__getattr__")
    assert explain(text=log).cause == cause
