"""The broken scripts, what the verdict on each must be, and the edit that its fix asks for."""

from dataclasses import dataclass, field
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"

INIT, JOINED = "init_process_group", "after_init_process_group"


@dataclass(frozen=True)
class Fault:
    name: str
    cause: str
    ranks: list[int]
    stage: str
    says: str  # in the summary or the evidence
    advice: str = ""  # in the fixes
    edit: tuple[str, str] | None = None  # what following that advice replaces, and with what
    outcome: str = "failed"
    nproc: int = 2
    only_on: str | None = None  # the one device on which it is a fault
    on_cuda: dict = field(default_factory=dict)  # the fields that differ there
    device_assert: bool = False  # on a GPU it fails in a kernel, and Python learns of that later

    @property
    def script(self):
        return SCRIPTS / f"{self.name}.py"


FIND_UNUSED = (".to(device))", ".to(device), find_unused_parameters=True)")
SET_DEVICE = "import torch; torch.cuda.set_device(dist.get_rank())"

# gloo aborts when the ranks' tensors differ in size, and NCCL waits.
HANGS = {"outcome": "hung"}

# fmt: off
FAULTS = [
    Fault("list_index", "user-error", [1], JOINED, "IndexError", "Fix", ("[2 if", "[1 if")),
    Fault("typo", "user-error", [0, 1], JOINED, "zeroes", "`zeros`", ("zeroes", "zeros")),
    Fault("exit_status", "user-error", [1], JOINED, "status 3"),
    Fault("hard_exit", "user-error", [1], JOINED, "os._exit(4)"),
    Fault("exit_in_handler", "user-error", [1], JOINED, "KeyError: 'lr'"),
    Fault("bad_arguments", "user-error", [0, 1], "startup", "required: --epochs"),
    Fault("missing_module", "user-error", [0, 1], JOINED, "house_metrics", "Install"),
    # NCCL's barrier is an all_reduce of one element, so there the two calls pair up and return.
    Fault("barrier_in_finally", "user-error", [1], JOINED, "ZeroDivisionError", outcome="hung",
          on_cuda={"outcome": "failed"}),
    Fault("swallowed_error", "user-error", [1], JOINED, "finished without", outcome="hung"),
    Fault("logged_error", "user-error", [1], JOINED, "went on to barrier", outcome="hung"),
    Fault("thread_then_hang", "user-error", [1], JOINED, "ended the thread", outcome="hung"),
    Fault("thread_then_finish", "user-error", [0], JOINED, "ended the thread", outcome="suspect"),
    Fault("thread_then_fail", "user-error", [1], JOINED, "IndexError"),
    Fault("worker_error", "user-error", [1], JOINED, "out of bounds", "num_workers=0"),
    Fault("worker_crash", "native-crash", [1], JOINED, "in __getitem__"),
    Fault("worker_crash_unsignalled", "native-crash", [1], JOINED, "in __getitem__"),
    Fault("segfault", "native-crash", [1], JOINED, "in decode"),
    Fault("terminated", "external-signal", [1], JOINED, "SIGTERM"),
    Fault("killed", "external-signal", [1], JOINED, "SIGKILL"),
    Fault("device_ids_on_cpu", "user-error", [0, 1], "distribute", "CPU model",
          "leave device_ids out", (", device_ids=[rank]", ""),
          on_cuda={"advice": "Move the model", "edit": ("(4, 2)", "(4, 2).to(rank)")}),
    Fault("removed_function", "version-mismatch", [0, 1], JOINED, "torch.set_deterministic",
          "use_deterministic_algorithms", ("set_deterministic", "use_deterministic_algorithms")),
    Fault("unused_everywhere", "unused-parameters", [0, 1], "training",
          "`extra.weight`, `extra.bias`", "find_unused_parameters=True", FIND_UNUSED),
    Fault("unused_on_one_rank", "unused-parameters", [1], "training", "1: no gradient for `extra.",
          "find_unused_parameters=True", FIND_UNUSED, outcome="hung"),
    Fault("marked_twice", "marked-ready-twice", [0, 1], "first_backward", "`body.",
          "use_reentrant=False", ("use_reentrant=True", "use_reentrant=False")),
    Fault("different_widths", "model-mismatch-across-ranks", [0], "distribute",
          "`1.weight` as [5, 4]", "same way", ("5 if rank == 0 else 4", "5"), nproc=3),
    Fault("different_frozen_layer", "model-mismatch-across-ranks", [0], "distribute",
          "`words.weight` as [12, 4]", "outside any `if`", ("if rank == 0:", "if True:"),
          on_cuda=HANGS),
    Fault("fully_shard_order", "model-mismatch-across-ranks", [1], "distribute",
          "`tone.weight`", "order of a set", ("in tasks", "in sorted(tasks)"), outcome="suspect"),
    Fault("fully_shard_widths", "model-mismatch-across-ranks", [2], "distribute",
          "`0.weight` as [36, 6]", "same way", ("36 if rank == 2 else 30", "36"), nproc=3,
          on_cuda=HANGS),
    Fault("fsdp_bypassed", "sharded-param-access", [0, 1], "first_forward", "`0.weight` is [8, 8]",
          "with FSDP.summon_full_params(model):",
          ("features =", "with FSDP.summon_full_params(model): features =")),
    Fault("fully_shard_bypassed", "sharded-param-access", [0, 1], "first_forward", "holds [4, 8]",
          "Call the model itself", ("model[0](", "model(")),
    Fault("detached_loss", "no-trainable-grad", [0, 1], "first_backward", "logits.detach()",
          "without `.detach()`", (".detach()", "")),
    Fault("all_frozen", "no-trainable-grad", [0, 1], "distribute", "0 of 30 parameters",
          "check the names", ('"classifier"', '"head"')),
    Fault("double_input", "dtype-mismatch", [1], "first_forward", "float64 to `0` (Linear)",
          ".to(torch.float32)", ("model(batch)", "model(batch.to(torch.float32))")),
    Fault("token_id", "index-out-of-range", [1], "first_forward", "token id 10 to `wte`",
          "at least 11 rows", ("Embedding(10", "Embedding(11"), device_assert=True),
    Fault("label", "index-out-of-range", [1], "after_first_forward", "label 3",
          "at least 4 outputs", ("Linear(4, 3)", "Linear(4, 4)"), device_assert=True),
    Fault("last_kernel", "index-out-of-range", [1], JOINED, "index 4", "at least 5 rows",
          ("ones(4", "ones(5"), device_assert=True),
    Fault("nan_crash", "non-finite", [1], JOINED, "2 NaN or inf", device_assert=True),
    Fault("nan_spreads", "non-finite", [1], "after_first_backward", "first in the loss"),
    Fault("nccl_without_gpu", "no-gpu-visible", [0, 1], INIT, "needed NCCL", "gloo",
          ('"nccl"', '"gloo"'), only_on="cpu"),
    Fault("disk_full", "disk-full", [0], JOINED, "free of"),
    Fault("port_taken", "port-in-use", [0], JOINED, "listens on it", "another port",
          ('"127.0.0.1", port', '"127.0.0.1", 0')),
    Fault("own_master_port", "rendezvous-failed", [0, 1], INIT, "MASTER_PORT", "setdefault",
          ('["MASTER_PORT"] = str(', '.setdefault("MASTER_PORT", "1") or ('), outcome="hung"),
    Fault("fixed_world_size", "rendezvous-failed", [0, 1], INIT, "world_size=4", "Leave out",
          (", world_size=4", ""), outcome="hung"),
    Fault("fixed_rank", "rendezvous-failed", [1], INIT, "rank=0", "Leave out", (", rank=0", ""),
          outcome="hung"),
    Fault("one_sided_debugging", "env-mismatch", [0], INIT, "'DETAIL' on rank 0",
          "every rank the same", ('== "0"', '== ""'), outcome="hung"),
    Fault("cumem_differs", "env-mismatch", [1], INIT, "unset on rank 0, '0' on rank 1",
          "every rank the same", ('== "1"', '!= ""'), outcome="suspect"),
]

FAULTS += [
    Fault("no_set_device", "device-not-bound", [1], "distribute", "cuda:0", "set_device",
          ("model =", f"{SET_DEVICE}; model ="), only_on="cuda"),
    Fault("thread_without_device", "device-not-bound", [1], JOINED, "ThreadPoolExecutor",
          "at the start of", ("dist.all_reduce", "torch.cuda.set_device(device); dist.all_reduce"),
          only_on="cuda"),
    Fault("fixed_gpu", "device-not-bound", [1], JOINED, "`mask` on cuda:0", "Replace the fixed",
          ('"cuda:0"', "device"), only_on="cuda"),
    Fault("batch_left_on_cpu", "user-error", [0, 1], "first_forward", "`batch` on the CPU",
          ".to(device)", ("model(batch)", "model(batch.to(device))"), only_on="cuda"),
    Fault("cpu_tensor_on_nccl", "user-error", [0, 1], JOINED, "`count` on the CPU", ".to(device)",
          ("(count)", "(count.to(device))"), only_on="cuda"),
    Fault("model_on_two_gpus", "device-map-with-ddp", [0, 1], "distribute", "cuda:0, cuda:1",
          only_on="cuda"),
    Fault("gpu_beyond_the_last", "too-many-ranks", [0, 1], JOINED, "a GPU beyond", "LOCAL_RANK",
          ("torch.cuda.device_count() + ", ""), only_on="cuda"),
    Fault("cuda_in_worker", "fork-after-cuda", [0, 1], JOINED, "The rank forked at",
          "num_workers=0", ("num_workers=1", "num_workers=0"), only_on="cuda"),
]

# These import transformers, so they come last: the warm ranks then change their imports once.
FAULTS += [
    Fault("hf_lora_targets", "lora-target-missing", [0, 1], "lora_wrap", "`c_fc` ×1",
          'target_modules=["c_attn"]', ("q_proj", "c_attn")),
    Fault("hf_lora_string", "lora-target-missing", [0, 1], "lora_wrap", "reads as a regex",
          'target_modules=["c_attn"]', ('"c_attn"', '["c_attn"]')),
    Fault("hf_positions", "index-out-of-range", [0, 1], "first_forward", "position 11",
          "Truncate the inputs to 8", ("ones(1, 12", "ones(1, 8"), device_assert=True),
    Fault("hf_inference_adapter", "no-trainable-grad", [0, 1], "first_backward", "frozen",
          "inference_mode=False", ("inference_mode=True", "inference_mode=False")),
    Fault("hf_removed_argument", "version-mismatch", [0, 1], "after_lora_wrap", "transformers",
          "eval_strategy", ("evaluation_strategy", "eval_strategy")),
]
# fmt: on
