"""Faults in the model, its adapter and its inputs."""

import difflib
import re

from nbdist.common.wording import at, some_names
from nbdist.diagnose.causes import Recognition
from nbdist.diagnose.live.failures.case import (
    Case,
    Explanation,
    describe_tensor,
    recognised,
)
from nbdist.diagnose.live.silent.non_finite import non_finite_origins, non_finite_verdict
from nbdist.protocol.evidence import (
    BadIndex,
    GraphCut,
    LoraTargets,
    ModelFacts,
    Operands,
    ShardedWeight,
    TensorFacts,
)
from nbdist.protocol.silent import NonFinite
from nbdist.state import RunState

_ABOUT_NAN = re.compile(
    r"(?<![a-z])(?:is_?|non)?(?:nans?|infs?|infinit[ey]|finite)(?![a-z])|diverge|between 0 and 1"
    r"|-9223372036854775808|invalid values|ill-conditioned|not positive-definite",
    re.IGNORECASE,
)
_DTYPE_WORDS = re.compile(
    r"\b(b?float\d*|double|half|long|int\d*|uint8|byte|bool)(?:Tensor)?\b", re.IGNORECASE
)
_DTYPES = {  # as torch's kernels name them
    "byte": "uint8",
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "int": "int32",
    "long": "int64",
}
_WRONG_DEVICE = re.compile(
    r"to be on the same device|No backend type associated with device type cpu|must be CUDA"
    r"|\(torch\.(\w+)\) and weight type \(torch\.cuda\.\1\)"
    r"|\(torch\.cuda\.(\w+)\) and weight type \(torch\.\2\)"
)
_ATTENTION = re.compile(r"attn|query|value|qkv|^[qv](_|$)|^w[qv]$")


def sharded_access(case: Case) -> Explanation | None:
    note = case.note(ShardedWeight)
    if note is None or (note.gathering and not case.reads_as("sharded-param-access")):
        return None
    return Explanation(
        "sharded-param-access",
        f"used `{note.name}` while {note.scheme} had it sharded.",
        [
            f"`{note.name}` is {list(note.shape)} in full; rank {case.rank.rank} holds {note.held}",
            f"`{note.call}`{at(case.where)} bypasses the wrapper's forward, which gathers it",
        ],
        _gathering_fixes(note),
    )


def _gathering_fixes(note: ShardedWeight) -> list[str]:
    generating = "generate" in note.call
    if note.scheme == "ZeRO-3":
        block = "deepspeed.zero.GatheredParameters(list(model.parameters()))"
    elif note.scheme == "FSDP":
        options = ", recurse=False" if generating else ""
        block = f"FSDP.summon_full_params(model{options})"
    else:
        method = note.call.removesuffix("()").rpartition(".")[2]
        if generating:
            return [f'Call `register_fsdp_forward_method(model, "{method}")` after fully_shard.']
        return [
            "Call the model itself, or register a method that replaces its forward with "
            "`register_fsdp_forward_method`. To read a weight, use its `.full_tensor()`."
        ]
    fixes = [f"Make the call on every rank inside `with {block}:`."]
    if generating:
        return [*fixes, "Pass `synced_gpus=True`, so that no rank stops generating early."]
    return [*fixes, "If the call is part of training, move it into the model's forward."]


def lora_targets(case: Case) -> Explanation | None:
    note = case.note(LoraTargets)
    if note is None or not case.reads_as("lora-target-missing"):
        return None
    names = list(note.available)
    typos = [m for want in note.wanted for m in difflib.get_close_matches(want, names, 1, 0.85)]
    choice = list(dict.fromkeys(typos)) or list(filter(_ATTENTION.search, names)) or names[:4]
    listed = ", ".join(f"`{name}` ×{count}" for name, count in list(note.available.items())[:24])
    if note.wanted:
        what_happened = (
            f"asked LoRA for {some_names(note.wanted, most=6)}, which {note.model} does not have "
            "as layers that peft can adapt."
        )
    else:
        what_happened = f"gave LoRA no target_modules, and peft has no default for {note.model}."
    if note.is_pattern:
        what_happened = (
            f"gave LoRA the string `{note.wanted[0]}`, which peft reads as a regex for a layer's "
            f"whole path, and no path in {note.model} matches it."
        )
    quoted = ", ".join(f'"{name}"' for name in choice)
    fixes = [f'Use `target_modules=[{quoted}]`, or `target_modules="all-linear"`.']
    return Explanation(
        "lora-target-missing", what_happened, [f"Its adaptable layers: {listed}"], fixes
    )


def no_gradient(case: Case) -> Explanation | None:
    model, cut = case.note(ModelFacts), case.note(GraphCut)
    if not case.reads_as("no-trainable-grad") or (model is None and cut is None):
        return None
    share = []
    if model:
        share = [f"{model.trainable:,} of {model.parameters:,} parameters train"]
    if model is not None and not model.trainable:
        fix = {
            "inference": "The adapter is in inference mode: load it with `is_trainable=True`, or "
            "set `inference_mode=False` in its config.",
            "trainable": "The adapter was frozen with the rest: freeze before get_peft_model.",
            "none": "Leave `requires_grad` on for the layers to train: check the names in the "
            "code that freezes them, and that no adapter has been merged away.",
        }[model.adapter]
        what_happened = f"had nothing to train: every parameter of {model.kind} is frozen."
        return Explanation("no-trainable-grad", what_happened, share, [fix])
    if "empty parameter list" in case.text:
        return Explanation(
            "no-trainable-grad",
            "gave the optimizer no parameters, although the model has trainable ones.",
            share,
            ["Check the filter on the parameters, and that their generator was not used up."],
        )
    if (model and model.frozen_checkpointing) or "None of the inputs have req" in case.output:
        what_happened = "ran reentrant checkpointing on frozen inputs, so the loss has no graph."
        fixes = ["Pass `use_reentrant=False`, or call `model.enable_input_require_grads()`."]
        return Explanation("no-trainable-grad", what_happened, share, fixes)
    if cut is not None:
        what_happened = f"cut the loss off from the parameters with `{cut.how}` at {cut.where}."
        fixes = [f"Compute the loss without `{cut.how}`, and keep a detached copy for logging."]
        if cut.how == "torch.tensor()":
            fixes = ["Join losses with torch.stack. To skip a batch, use `output.sum() * 0`."]
        return Explanation(
            "no-trainable-grad", what_happened, [f"`{cut.where.code}`", *share], fixes
        )
    return Explanation(
        "no-trainable-grad", "had a loss that depends on no trainable parameter.", share
    )


def follows_from_nan(case: Case) -> bool:
    """Whether the error is about values, and there are NaNs to be seen."""
    note = case.note(Operands) or Operands(None, ())
    checks = case.error is not None and case.error.type in ("AssertionError", "SystemExit")
    code = ""
    if case.where and checks:
        code = case.where.code
    words = f"{case.text} {note.condition} {code}"
    printed = _printed_by_gpu(case)
    asserted = printed is not None and printed.cause == "non-finite"
    if not (case.reads_as("non-finite") or asserted or _ABOUT_NAN.search(words)):
        return False
    return any(tensor.non_finite for tensor in note.tensors) or bool(_first_nans(case.state))


def _is_device_assert(case: Case) -> bool:
    return "device-side assert" in case.text or "CUBLAS_STATUS" in case.text


def _printed_by_gpu(case: Case) -> Recognition | None:
    """A device-side assert gives its reason only in the rank's output."""
    if not _is_device_assert(case):
        return None
    lines = case.output.splitlines()
    return recognised("\n".join(line for line in lines if "device-side assert" not in line))


def non_finite(case: Case) -> Explanation | None:
    if not follows_from_nan(case):
        return None
    note, born = case.note(Operands), _first_nans(case.state)
    tensors = []
    if note:
        tensors = [tensor for tensor in note.tensors if tensor.non_finite]
    evidence = [f"{describe_tensor(t)}, with {t.non_finite:,} NaN or inf" for t in tensors[:4]]
    if not born:
        return Explanation("non-finite", f"found NaN or inf in `{tensors[0].name}`.", evidence)
    first, origin = born[min(born)], non_finite_verdict(case.state)
    seen = (
        f"{first.value} showed first in the {first.what}{at(first.where)}, in step {first.step + 1}"
    )
    what_happened = f"first had the NaN or inf that ended the run{at(case.where)}."
    fixes = origin.fixes if origin else ()
    return Explanation("non-finite", what_happened, [seen, *evidence], fixes, ranks=sorted(born))


def _first_nans(state: RunState) -> dict[int, NonFinite]:
    """A crash may come before a NaN of the last step has done any other harm."""
    latest = {r.rank: n for r in state.ranks for n in r.noted(NonFinite) if n.step >= r.step}
    return non_finite_origins(state) or latest


def bad_index(case: Case) -> Explanation | None:
    note, model = case.note(BadIndex), case.note(ModelFacts)
    if note is None:
        return _unread_index(case, model)
    has = "classes" if note.kind == "label" else "rows"
    what_happened = f"passed {note.kind} {note.value} to {note.table}, which has {note.size} {has}."
    evidence = [f"Values from 0 to {note.size - 1} are valid"]
    if note.value < 0:
        if note.kind == "label":
            fix = f"Mark ignored labels with -100, or pass `ignore_index={note.value}`."
        else:
            fix = f"Keep {note.value} out of the inputs: pad them with a real id."
    elif note.kind == "label":
        fix = f"Give the head at least {note.value + 1} outputs, or number the labels from 0."
    elif note.kind == "position":
        fix = f"Truncate the inputs to {note.size} tokens (`truncation=True, max_length=`)."
    elif note.kind == "token id" and model and model.tokens and model.tokens > note.size:
        evidence.append(f"The tokenizer has {model.tokens} tokens")
        fix = "Call `model.resize_token_embeddings(len(tokenizer))` right after loading the model."
    else:
        fix = f"Give {note.table} at least {note.value + 1} rows, or keep ids below {note.size}."
    return Explanation("index-out-of-range", what_happened, evidence, [fix])


def _unread_index(case: Case, model: ModelFacts | None) -> Explanation | None:
    """The index itself was not found, as after a device-side assert, when no tensor can be read."""
    if _is_device_assert(case):
        printed = _printed_by_gpu(case)
        found = printed or case.known
        if found is None or found.cause not in ("index-out-of-range", "non-finite"):
            return None
        evidence = []
        if printed:
            evidence = [f"The GPU printed: {printed.words}"]
        if found.cause == "non-finite":
            return Explanation(found.cause, "found NaN or inf on the GPU.", evidence)
    else:
        operands = case.note(Operands)
        in_model = operands is not None and operands.module is not None
        line = case.where.code if case.where else ""
        by_tensor = re.search(r"gather|scatter|index_select|one_hot|embed|label", line)
        if not case.reads_as("index-out-of-range") or not (in_model or by_tensor):
            return None
        if index := re.search(r"index (-?\d+) is out of bounds for .* with size (\d+)", case.text):
            what_happened = f"used index {index[1]}{at(case.where)} on an axis of size {index[2]}."
            fix = f"Keep the indices below {index[2]}, and mask ignored ones such as -100 first."
            return Explanation("index-out-of-range", what_happened, fixes=[fix])
        evidence = []
    tables = model.tables if model else {}
    evidence += [f"`{name}` has {rows} rows" for name, rows in list(tables.items())[:4]]
    if model and model.tokens and tables and model.tokens > max(tables.values()):
        evidence.append(f"The tokenizer has {model.tokens} tokens")
    what_happened = "indexed past the end of a table."
    if _is_device_assert(case) and _printed_by_gpu(case) is None:
        what_happened = (
            "failed a device-side assert, which mostly means an index past the end of a table."
        )
    return Explanation("index-out-of-range", what_happened, evidence, confidence="likely")


def left_on_cpu(case: Case) -> Explanation | None:
    operands = case.note(Operands)
    if operands is None or not _WRONG_DEVICE.search(case.text):
        return None
    if case.reads_as("device-not-bound"):  # the two devices are both GPUs
        return None
    # A tensor with no dimensions may stay on the CPU, except in a collective.
    on_cpu = [tensor for tensor in operands.tensors if tensor.device == "cpu"]
    stray = next((t for t in on_cpu if t.shape or "same device" not in case.text), None)
    if stray is None:
        return None
    evidence = list(map(describe_tensor, operands.tensors[:4]))
    what_happened = (
        f"left `{stray.name}` on the CPU, where the call{at(case.where)} needs it on the GPU."
    )
    if stray.parameter:
        moved = "the module that holds it"
    else:
        moved = "it"
    fix = f"Move {moved} to the rank's GPU with `.to(device)`."
    return Explanation("user-error", what_happened, evidence, [fix], kind=case.where)


def dtypes(case: Case) -> Explanation | None:
    if not case.reads_as("dtype-mismatch"):
        return None
    assert case.known is not None
    operands, model = case.note(Operands), case.note(ModelFacts)
    samples = model.samples if model else ()
    if "unscale" in case.text or "uniform" in case.text:
        trained = [t for t in samples if t.requires_grad or "uniform" in case.text]
        what_happened = (
            f"trained parameters in {' and '.join(dict.fromkeys(t.dtype for t in trained))}."
        )
        evidence = list(map(describe_tensor, trained))
        if not trained:
            return None
        return Explanation("dtype-mismatch", what_happened, evidence, case.known.fixes)
    words = _DTYPE_WORDS.findall(
        case.text.replace("long int", "long").replace("unsigned char", "byte")
    )
    said = [_DTYPES.get(word.lower(), word.lower()) for word in words]
    tensors = []
    if operands:
        tensors = [t for t in operands.tensors if t.dtype in said or not said]
    if operands is None or not tensors:
        return None
    evidence = list(map(describe_tensor, tensors[:6]))
    weight = next((t for t in operands.tensors if t.parameter), None)
    given = next((t for t in tensors if not t.parameter), None)
    if weight and given and operands.module and given.dtype != weight.dtype:
        what_happened = f"fed {given.dtype} to {operands.module}, whose weight is {weight.dtype}."
        return Explanation(
            "dtype-mismatch", what_happened, evidence, _casts(operands.module, given, weight)
        )
    what_happened = (
        f"gave a tensor of the wrong dtype to {operands.module or 'the call'}{at(case.where)}."
    )
    fixes = []
    if "int64" in said:
        fixes = ["Make class labels and ids int64 with `.long()`, and other targets `.float()`."]
    return Explanation("dtype-mismatch", what_happened, evidence, fixes)


def _casts(module: str, given: TensorFacts, weight: TensorFacts) -> list[str]:
    if "Embedding" in module:
        return ["An embedding takes integer ids: cast them with `.long()`."]
    fixes = [f"Cast the input with `.to(torch.{weight.dtype})`."]
    if given.dtype in ("float16", "bfloat16", "float32"):
        fixes.append(f"Or cast {module} to {given.dtype}, or run the forward under torch.autocast.")
    return fixes
