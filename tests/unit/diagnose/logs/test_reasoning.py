"""Logs that only GPUs and clusters write, composed from the libraries' own formats."""

import subprocess
import sys

import pytest

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.samples import (
    SITE,
    STEPS,
    out_of_memory,
    summary,
    traceback,
    watchdog,
)

FORWARD = "torch/nn/modules/module.py:_call_impl"
INIT = "torch/distributed/distributed_c10d.py:init_process_group"
SET_DEVICE = "torch/cuda/__init__.py:set_device"
ECHO = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.7]:4000"
NVML = f"{SITE}/torch/cuda/__init__.py:829: UserWarning: Can't initialize NVML\n"
BF16 = traceback("ValueError: Your setup doesn't support bf16/gpu.")
ASSERT = traceback("RuntimeError: CUDA error: device-side assert triggered", FORWARD)
DRIVER_OOM = "RuntimeError: CUDA error: out of memory"
TWO_DEVICES = "RuntimeError: Expected all tensors on one device, but found at least two devices, "
TWO_DEVICES += "cuda:0 and cuda:1!"
UNRESOLVED = "[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu7, 29500) cannot be "
UNRESOLVED += "retrieved (gai error: -2 - Name or service not known).\n"


def nccl(code, last=""):
    head = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77"
    return f"{head}\n{code}: see NCCL_DEBUG.\nLast error:\n{last}"


def duplicates(*pairs):
    line = "gpu7:1:2 [0] init.cc:737 NCCL WARN Duplicate GPU detected : rank {} and rank {} both"
    return "".join(line.format(*pair) + " on CUDA device 1000\n" for pair in pairs)


CAUSES = {
    "own tensors": (out_of_memory(own=78, free=0.5), "device-oom"),
    "a tenant": (out_of_memory(own=9, free=0.5), "gpu-occupied"),
    "itself under the host's pid": (
        out_of_memory(own=77, free=0.5, others="Process 4242 has 79.40 GiB memory in use. "),
        "device-oom",
    ),
    "a tensor too large for any GPU": (out_of_memory(own=9, free=20, wanted=300), "device-oom"),
    "a tenant, in the old wording": (
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 23.70 GiB total "
        "capacity; 1.10 GiB already allocated; 3.56 MiB free; 1.20 GiB reserved in total)",
        "gpu-occupied",
    ),
    "the driver refuses a context": (traceback(DRIVER_OOM, SET_DEVICE), "gpu-occupied"),
    "the driver refuses mid-run": (STEPS + traceback(DRIVER_OOM, FORWARD), "device-oom"),
    "bf16 on an old GPU": (BF16, "arch-unsupported"),
    "bf16 with no driver": (NVML + BF16, "driver-unavailable"),
    "an assert on an index": (
        "Indexing.cu:1: Assertion `srcIndex < srcSelectDimSize` failed.\n" + ASSERT,
        "index-out-of-range",
    ),
    "an assert on a NaN": (
        ASSERT + "Compare.cu:1: Assertion `probability tensor contains either `inf`, `nan` or "
        "element < 0` failed.",
        "non-finite",
    ),
    "unbound ranks": (duplicates((0, 1), (1, 0), (2, 0), (3, 0)), "device-not-bound"),
    "surplus ranks": (duplicates((0, 2), (2, 0), (1, 3), (3, 1)), "too-many-ranks"),
    "a fixed device": (traceback(TWO_DEVICES, FORWARD), "device-not-bound"),
    "a device map": (
        traceback(TWO_DEVICES, "accelerate/hooks.py:new_forward"),
        "device-map-with-ddp",
    ),
    "a vague NCCL error": (traceback(nccl("ncclSystemError")), "nccl-transport"),
    "NCCL out of shared memory": (
        traceback(nccl("ncclSystemError", "Error while creating shared memory segment /dev/shm/n")),
        "shm-exhausted",
    ),
    "NCCL after a peer's death": (
        traceback(nccl("ncclRemoteError", "Connection closed by remote peer gpu8<4000>")),
        "insufficient-evidence",
    ),
    "NCCL with a bad link": (
        traceback(nccl("ncclRemoteError", "NET/IB : Got completion from peer with error 12")),
        "nccl-transport",
    ),
    "a CUDA error that says nothing": (
        traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", FORWARD),
        "insufficient-evidence",
    ),
    "a timeout at the meeting": (
        traceback("RuntimeError: Socket Timeout", INIT),
        "rendezvous-failed",
    ),
    "Ctrl-C at the meeting": (traceback("KeyboardInterrupt", INIT), "rendezvous-failed"),
    "Ctrl-C in a step": (traceback("KeyboardInterrupt", FORWARD), "external-signal"),
    "a library calls a library wrongly": (
        traceback("TypeError: step() got an unexpected keyword argument 'x'", "trl/a.py:train"),
        "version-mismatch",
    ),
    "a script calls itself wrongly": (
        traceback("TypeError: step() got an unexpected keyword argument 'x'"),
        "user-error",
    ),
    "a package that is not installed": (
        traceback("ModuleNotFoundError: No module named 'wandb'"),
        "user-error",
    ),
    "a handled error that led to another": (
        traceback("OSError: [Errno 28] No space left on device")
        + "\nDuring handling of the above exception, another exception occurred:\n\n"
        + traceback("RuntimeError: the checkpoint was not saved"),
        "disk-full",
    ),
    "the scheduler's OOM killer": (
        "slurmstepd: error: *** STEP 7.0 ON gpu7 CANCELLED AT 2025-07-04T12:00:01 ***\n"
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
        "host-oom",
    ),
    "DeepSpeed's report of a signal": (
        "[2025-07-04 12:00:01,000] [ERROR] [launch.py:325:sigkill_handler] ['python'] exits with "
        "return code = -7\n  0%|          | 0/10 [00:00<?, ?it/s]",
        "shm-exhausted",
    ),
    "a warning that foretells the end": (
        "cuda/__init__.py:235: UserWarning:\nsm_120 is not compatible with the current PyTorch "
        "installation.",
        "arch-unsupported",
    ),
    "a transport that NCCL did without": (
        "gpu7:1:2 [0] NCCL WARN Call to ibv_open_device failed\n" + traceback("KeyError: 'x'"),
        "user-error",
    ),
    "a download that broke off": (
        traceback("requests.exceptions.ConnectionError: Connection reset by peer"),
        "user-error",
    ),
    "a wait for the master, still going": (UNRESOLVED * 3, "rendezvous-failed"),
    "a store that keeps retrying": (
        "[W1 TCPStore.cpp:3] [c10d] TCP client failed to connect/validate to host gpu7:1 - "
        "retrying (try=4): Connection reset by peer\nframe #0: a\nframe #1: b\nframe #2: c",
        "rendezvous-failed",
    ),
    "training on the CPU for want of a driver": (
        "cuda.py:1: UserWarning: CUDA initialization: CUDA driver initialization failed\n" + STEPS,
        "driver-unavailable",
    ),
    "a length that no tensor has": (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
        "collective-mismatch",
    ),
    "a busy port, in the system's own language": (
        "[W socket.cpp:1] [c10d] no bind to gpu7:1 (errno: 98 - Adresse belegt).\n"
        "[E socket.cpp:2] [c10d] The server socket has failed to listen on any local network "
        "address.",
        "port-in-use",
    ),
    "no NVML, and then no GPU": (NVML + "GPU available: False, used: False", "driver-unavailable"),
    "a loss that stays NaN": (STEPS + "{'loss': nan}\n{'loss': 0.0}\n", "non-finite"),
    "gradients that stay NaN": (STEPS.replace("1.5", "nan"), "non-finite"),
    "a traceback that is cut off": (traceback("", FORWARD), "insufficient-evidence"),
    "one that is cut off in a build": (
        traceback("", "torch/utils/cpp_extension.py:_jit_compile"),
        "extension-build-failed",
    ),
    "one that is cut off as DDP checks the last step": (
        traceback("", "torch/nn/parallel/distributed.py:forward:self.reducer._rebuild_buckets()"),
        "unused-parameters",
    ),
    "NCCL's error without a traceback": ("NCCL error in: group.cpp:7", "insufficient-evidence"),
    "a name that a library could not import": (
        traceback("NameError: name 'kernel' is not defined", "peft/model.py:forward"),
        "version-mismatch",
    ),
    "a table of trials": ("Number of errored trials: 2", "insufficient-evidence"),
    "a launcher that has to force a rank": (
        "[WARNING] Unable to shutdown process 41 via 15, forcefully exiting via 9",
        "insufficient-evidence",
    ),
    "a worker's death": ("Worker Shard pid 41 died, exit code: 3", "insufficient-evidence"),
    "a loss scale with no floor": (
        STEPS + "Skipping step. Attempted loss scale: 0.0, reducing to 0.0",
        "non-finite",
    ),
    "a guess in the prose": (
        "I first thought of a Segmentation fault.\n" + traceback("KeyError: 'x'"),
        "user-error",
    ),
    "a cause's words in a listing": (
        "File ~/train.py:5, in main()\n      3 try:\n"
        "      4     run('No CUDA GPUs are available')\n"
        "----> 5     1 / 0\n      6 except torch.cuda.OutOfMemoryError:\n\n"
        "ZeroDivisionError: division by zero",
        "user-error",
    ),
}
HARMLESS = {
    "a library's look for an optional part": "Traceback (most recent call last):\n"
    f'  File "{SITE}/kernels/__init__.py", line 5, in _is_cutlass_available\n'
    "    import cutlass\nModuleNotFoundError: No module named 'cutlass'\n",
    "a clean exit in an IDE": "Process finished with exit code 0\n",
    "a rank's note": "[I socket.cpp:90] [c10d] The client socket has connected.\n",
    "a machine with no driver at all": "cuda.py:1: UserWarning: CUDA initialization: Found no "
    "NVIDIA driver on your system.\n" + STEPS,
    "a logger's error about a side task": "ERROR the job failed to upload a plot\n",
    "a network plugin that NCCL does without": "NCCL WARN NET/OFI initialization failed\n",
    "a missing NVML alone": NVML + STEPS,
    "an optional extension": f"{SITE}/torchvision/io/image.py:13: UserWarning: "
    "Failed to load image Python extension:\n'image.so: undefined symbol: _ZN3c10'\n",
    "IPv6": "[W socket.cpp:601] [c10d] The client socket cannot be initialized to "
    "connect to [localhost]:29500 (errno: 97 - Address family not supported by protocol).",
    "a port that the launcher already holds": "[W socket.cpp:426] [c10d] The server "
    "socket has failed to bind to [::]:29500 (errno: 98 - Address already in use).",
    "a master that was found in the end": UNRESOLVED * 3 + STEPS,
    "TensorFlow's look for a GPU": "E cuda_driver.cc:300] failed call to cuInit: "
    "CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected\n",
    "a skipped fp16 step": STEPS.replace("1.5", "nan", 2),
    "a best loss that starts infinite": "best_loss: inf\n",
    "an error at exit": STEPS
    + "Exception ignored in: <function Pool.__del__>\n"
    + traceback("AttributeError: 'NoneType' object has no attribute 'dumps'"),
    "an error that was survived": traceback("OSError: image file is truncated") + STEPS,
    "a retry": "WARNING:urllib3:Retrying after ConnectionResetError: Connection reset by peer\n",
}


@pytest.mark.parametrize("case", CAUSES)
def test_names_the_cause(case):
    log, cause = CAUSES[case]
    assert explain(text=log).cause == cause


@pytest.mark.parametrize("case", HARMLESS)
def test_accuses_no_healthy_run(case):
    assert explain(text=HARMLESS[case]).outcome == "ok"


@pytest.mark.parametrize(
    ("log", "cause", "ranks"),
    [
        (watchdog(1) + watchdog(3) + watchdog(0), "collective-timeout", [2]),
        (watchdog(7), "collective-timeout", []),
        (watchdog(0, op="BROADCAST") + watchdog(1) + watchdog(2), "collective-mismatch", [0]),
        (watchdog(0) + watchdog(1, size=64) + watchdog(2), "collective-mismatch", [1]),
        (watchdog(0, seq=1) + watchdog(1, seq=1), "nccl-transport", []),
        (
            watchdog(0)
            + "[rank5]:[E704 12:10:02.0 P.cpp:1] Received a dump signal due to a collective "
            "timeout from rank 0. Last enqueued NCCL work: 6, last completed NCCL work: 6.",
            "collective-timeout",
            [5],
        ),
        (watchdog(0) + traceback(out_of_memory(own=78, free=0), rank=1), "device-oom", [1]),
        (watchdog(0) + summary((1, -9), (0, -6)), "host-oom", [1]),
        (traceback(ECHO, rank=0) + summary((0, 1), (1, -11)), "native-crash", [1]),
        (traceback(ECHO) + summary((0, 1), (1, -9)), "host-oom", [1]),
        (traceback(ECHO, rank=0) + summary((0, 1), (1, -15)), "insufficient-evidence", []),
        (traceback(ECHO, rank=0) + summary((1, -15), (0, 1)), "external-signal", [1]),
        ("rank4]: KeyError: 1", "user-error", [4]),
        (traceback("KeyError: 1") + summary((11, 1), (8, -15)), "user-error", [11]),
        ("-- Process 3 terminated with the following error:\n" + ASSERT, "index-out-of-range", [3]),
    ],
)
def test_blames_the_culprit_and_not_its_victims(log, cause, ranks):
    verdict = explain(text=log)
    assert (verdict.cause, verdict.ranks, verdict.also) == (cause, ranks, [])


@pytest.mark.parametrize(
    ("frames", "stage"),
    [
        ([], "startup"),
        ([INIT], "init_process_group"),
        (["transformers/modeling_utils.py:from_pretrained"], "model_load"),
        (["peft/mapping.py:get_peft_model"], "lora_wrap"),
        (["torch/nn/parallel/distributed.py:__init__"], "distribute"),
        (["transformers/generation/utils.py:generate", FORWARD], "generate"),
        ([FORWARD], "first_forward"),
        (["torch/_tensor.py:backward", FORWARD], "first_backward"),
        (["torch/optim/adamw.py:step"], "optimizer_step"),
    ],
)
def test_reads_the_stage_from_the_stack(frames, stage):
    verdict = explain(text=traceback(out_of_memory(own=78, free=0), *frames))
    assert (verdict.stage, verdict.location.line) == (stage, 12)


@pytest.mark.parametrize("own", [78, 60, 45, 9])
def test_memory_is_proof_only_when_the_figures_are_clear(own):
    verdict = explain(text=out_of_memory(own=own, free=0.5))
    assert (verdict.confidence == "proven") == (own in (78, 9))


def test_names_the_rival_suspect():
    warning = "[W1 P.cpp:5] using GPU 0 as device used by this process is currently unknown.\n"
    failure = traceback(nccl("ncclUnhandledCudaError", "Cuda failure 'invalid argument'"))
    verdict = explain(text=warning + failure)
    assert [verdict.cause, verdict.also[0].cause] == ["env-mismatch", "device-not-bound"]


def test_names_what_replaced_a_removed_function():
    log = traceback("AttributeError: module 'torch' has no attribute 'set_deterministic'")
    assert "torch.use_deterministic_algorithms" in explain(text=log).fixes[0]


def test_a_nan_is_only_suspect_while_the_run_goes_on():
    log = STEPS + "{'loss': nan}\n"
    assert explain(text=log).outcome == "suspect"
    assert explain(text=log + summary((0, 1))).outcome == "failed"


@pytest.mark.parametrize("printer", ["rich", "IPython"])
def test_reads_decorated_tracebacks_as_their_libraries_draw_them(tmp_path, printer):
    script = tmp_path / ("a_folder_with_a_name_too_long_for_the_box_" * 2) / "train.py"
    script.parent.mkdir()
    script.write_text(
        "import json\nhint = 'CUDA out of memory. Tried to allocate'\njson.loads('')\n"
    )
    draw = {
        "rich": "import rich.traceback, runpy; rich.traceback.install(width=60); runpy.run_path(p)",
        "IPython": "import IPython; IPython.InteractiveShell().run_line_magic('run', p)",
    }
    command = [sys.executable, "-c", f"p = {str(script)!r}; {draw[printer]}"]
    done = subprocess.run(command, capture_output=True, text=True)
    verdict = explain(text=done.stdout + done.stderr)
    assert (verdict.cause, verdict.also) == ("user-error", [])
    assert (verdict.location.file, verdict.location.line) == (str(script), 3)


def test_reads_a_boxed_frame_that_wraps_just_before_its_function():
    rows = ["/home/project/tra", "in.py:3", "in <module>", "❱ 3 hint('CUDA out of memory.')"]
    box = "\n".join(f"│ {row:32} │" for row in rows)
    verdict = explain(text=f"╭─ Traceback (most recent call last) ─╮\n{box}\n╰──╯\nKeyError: 'lr'")
    assert (verdict.cause, verdict.location.line) == ("user-error", 3)


def test_reports_ranks_that_fail_for_reasons_of_their_own():
    verdict = explain(text=traceback("KeyError: 'lr'", rank=1) + traceback("OSError: gone", rank=0))
    assert [found.ranks for found in (verdict, *verdict.also)] == [[1], [0]]


def test_masks_secrets_in_what_it_quotes():
    token = "hf_" + "a1B2" * 9
    verdict = explain(text=traceback(f"OSError: refused {token} with password=hunter2"))
    assert "refused" in verdict.summary
    assert not any(secret in str(verdict.to_dict()) for secret in (token, "hunter2"))


def test_a_listing_does_not_continue_a_frame_that_is_as_wide_as_a_wrap():
    frames = [
        f"File /home/{name * 60}.py:3\n      2 hint('No CUDA GPUs are available')" for name in "ab"
    ]
    assert explain(text="\n".join([*frames, "KeyError: 'lr'"])).cause == "user-error"


def test_reads_the_line_from_a_notebooks_links():
    link = "(vscode-notebook-cell:?execution_count=3&line=2)"
    verdict = explain(text=f"Cell In[3], [line 2]{link}\n----> [2]{link} go()\nKeyError: 'lr'")
    assert verdict.location.line == 2


def test_an_abort_at_exit_gets_its_own_fix_and_hides_no_error():
    abort = "terminate called without an active exception\n"
    verdict = explain(text=STEPS + abort + summary((1, -6)))
    assert (verdict.cause, verdict.ranks) == ("native-crash", [1])
    assert "still running when Python shut down" in verdict.fixes[0]
    verdict = explain(text=STEPS + traceback("KeyError: 'label'") + abort + summary((1, -6)))
    assert (verdict.cause, verdict.also) == ("user-error", [])
    assert not any("shut down" in fix for fix in verdict.fixes)
