"""Logs of runs that failed on a file or a checkpoint."""

import pytest

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.samples import STEPS, traceback

LOAD = "torch/serialization.py:load"
CUT = "RuntimeError: PytorchStreamReader failed reading zip archive: not a ZIP archive"
GONE = "FileNotFoundError: [Errno 2] No such file or directory: "
SIZES = (
    "RuntimeError: Error(s) in loading state_dict for Net:\n\tsize mismatch for fc.weight: copying "
    "a param with shape torch.Size({}) from checkpoint, the shape in current model is "
    "torch.Size({})."
)
IN_PLACE = (
    "RuntimeError: one of the variables needed for gradient computation has been modified by an "
    "inplace operation: [torch.cuda.{} is at version 3; expected version 2 instead."
)
NO_RATE = "{'loss': 1.5, 'learning_rate': 0.0, 'epoch': 1.5}\n"
WATCHDOG = (
    "[rank{0}]:[E ProcessGroupNCCL.cpp:6] [Rank {0}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum={1}, OpType={2}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600001 "
    "milliseconds before timing out.\n[rank{0}]:[E ProcessGroupNCCL.cpp:9] [PG ID {3} Rank {0}] "
    "Timeout at NCCL work: {1}, last enqueued NCCL work: 60, last completed NCCL work: {4}.\n"
)


def on_ranks(ranks, error, *frames):
    return "".join(traceback(error, *frames, rank=rank) for rank in ranks)


def two_timeouts(second_group):
    first = WATCHDOG.format(0, 41, "_REDUCE_SCATTER_BASE", 0, 40)
    return first + WATCHDOG.format(1, 47, "_ALLGATHER_BASE", second_group, 46)


CASES = {
    "file-race": [
        on_ranks([1, 2], CUT, LOAD),
        STEPS + on_ranks([0, 1], "EOFError: Ran out of input", LOAD),
        on_ranks([3], "json.decoder.JSONDecodeError: Expecting value", "json/__init__.py:load"),
        on_ranks([1], GONE + "'runs/best.pt'", LOAD),
        on_ranks([1], "RuntimeError: Parent directory runs/7 does not exist."),
        on_ranks([0], "OSError: [Errno 39] Directory not empty: 'runs/7'", "shutil.py:rmtree"),
        traceback("FileExistsError: [Errno 17] File exists: 'runs'", "os.py:makedirs"),
        on_ranks([0], GONE + "'eval/part_1.pkl'"),
        on_ranks([0], GONE + "'/home/a/.triton/cache/b/kernel.json'"),
        traceback("FileExistsError: [Errno 17]", "torch/multiprocessing/spawn.py:_wrap", "a.py:f"),
        traceback(GONE + "'runs/new' -> 'runs/7'"),
        'FileNotFoundError  File "train.py", line 3, in save\n: [Errno 2] No such file or '
        "directory: 'runs/new' -> 'runs/7'\n",
    ],
    "checkpoint-incomplete": [
        SIZES.format([0], [16, 8]),
        SIZES.format([64], [16, 8]),
        on_ranks([0, 1], CUT, LOAD),
        "Removed shared tensor {'model.norm.weight'} while saving. This should be OK",
    ],
    "checkpoint-mismatch": [
        SIZES.format([8, 8], [16, 8]),
        'RuntimeError: Missing key(s) in state_dict: "fc.weight".',
        on_ranks([2, 3], GONE + "'ckpt/optim_rank2.pt'", LOAD),
        on_ranks([0], "IndexError: out of range", "deepspeed/engine.py:_load_zero_checkpoint"),
        traceback(
            "RuntimeError: The size of tensor a (64) must match the size of tensor b (32)",
            "torch/optim/adam.py:_multi_tensor_adam",
        ),
        traceback("IndexError: tuple index out of range", "torch/cuda/random.py:set_rng_state_all"),
        "ValueError: This checkpoint was saved with 8 ranks, but the world size is now 4",
    ],
    "weights-not-loaded": [
        "UserWarning: Found missing adapter keys while loading the checkpoint: ['a.lora_A.weight']",
        "Some weights of the model checkpoint at out were not used when initializing Net: "
        "['_orig_mod.fc.weight']",
    ],
    "buffer-modified-in-place": [
        IN_PLACE.format("FloatTensor [64]]"),
        IN_PLACE.format("LongTensor [1, 128]]"),
    ],
    "ineffective-update": [STEPS + STEPS.replace("1.5", "0.0"), STEPS + NO_RATE * 5],
    "sharded-param-access": [SIZES.format([16, 8], [0])],
    "collective-mismatch": [two_timeouts(second_group=0)],
    "collective-timeout": [two_timeouts(second_group=2)],
    "user-error": [
        on_ranks([0, 1], GONE + "'runs/best.pt'", LOAD),
        on_ranks([1], GONE + "'images/7.jpg'"),
        traceback("json.decoder.JSONDecodeError: Expecting value", "json/__init__.py:load"),
        IN_PLACE.format("FloatTensor [8, 64]], which is output 0 of ReluBackward0,"),
    ],
    None: [
        NO_RATE * 5 + NO_RATE.replace("0.0", "1e-05") + NO_RATE,
        "Some weights of the model checkpoint at bert were not used when initializing Net: "
        "['cls.predictions.bias']",
        "Removed shared tensor {'lm_head.weight'} while saving. This should be OK",
        "_IncompatibleKeys(missing_keys=[], unexpected_keys=['module.fc.weight'])",
    ],
}


@pytest.mark.parametrize("cause", CASES)
def test_names_the_cause(cause):
    assert [explain(text=log).cause for log in CASES[cause]] == [cause] * len(CASES[cause])


def test_a_warning_alone_is_only_suspect():
    assert explain(text=CASES["checkpoint-incomplete"][-1] + "\n" + STEPS).outcome == "suspect"
