"""The tensors, tables and layers that an error is about."""

import ast
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbdist.common.weight_names import plain_name
from nbdist.protocol.evidence import BadIndex, LoraTargets, ModelFacts, Operands, TensorFacts
from nbdist.rank.introspect.syntax import around
from nbdist.rank.introspect.tensors import is_tensor
from nbdist.rank.probes.error_context import ErrorContext, tensor_facts
from nbdist.rank.probes.source import is_module, named_in, variables

MAX_OPERANDS = 12
MAX_TABLES = 16

_FUNCTIONAL = "/torch/nn/functional.py"
_ADAPTABLE = re.compile(r"Linear|Conv\d[dD]$|^Embedding$|^MultiheadAttention$")
_TABLE_KINDS = {"position": "pos|wpe", "token type": "type|segment", "token id": "tok|word|wte|emb"}
_TWO_SIZES = re.compile(r"size of (?:the )?tensor (?:a )?\((\d+)\) must match .*?\((\d+)\)")


def operands(context: ErrorContext) -> Iterator[Operands]:
    named, condition = dict(context.named), ""
    for frame, line in context.user_frames[-1:]:
        guards = [
            node for node in around(frame.f_code.co_filename, line) if isinstance(node, ast.If)
        ]
        if guards:
            condition = ast.unparse(guards[0].test)
            named |= named_in(frame, guards[0].test)
        if sum(map(is_tensor, named.values())) < 2:  # as in `loss.backward()`
            named |= variables(frame)
    # Of two names for one tensor, the later is the user's.
    distinct = {id(value): (name, value) for name, value in named.items()}
    facts = (_operand(context, *distinct[id(value)]) for value in named.values())
    tensors = tuple(dict.fromkeys(filter(None, facts)))[:MAX_OPERANDS]
    if tensors:
        module_title = None
        if context.running:
            module_title = context.title_of(context.running[-1])
        yield Operands(module_title, tensors, condition)


def _operand(context: ErrorContext, name: str, value: Any) -> TensorFacts | None:
    if type(value) is float and math.isnan(value):
        return TensorFacts(name, (), "float", "cpu", non_finite=1)
    if not is_tensor(value) or value.is_nested or _is_lazy(value):
        return None
    parameter = isinstance(value, sys.modules["torch"].nn.Parameter) or name.endswith(".weight")
    if "out of memory" in context.message:
        count = None
    else:
        count = _non_finite(context.values(value))
    return tensor_facts(context.name_of(value, name), value, parameter=parameter, non_finite=count)


def _non_finite(values: Any) -> int | None:
    if values is None or not values.is_floating_point() or values.element_size() < 2:
        return None
    if values.max().isfinite():  # a mask's -inf is no fault
        return 0
    return int(values.isfinite().logical_not().sum())


def _is_lazy(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninitialized")


def model_facts(context: ErrorContext) -> Iterator[ModelFacts]:
    model = context.model
    if not is_module(model):
        return
    parameters = [(name, p) for name, p in model.named_parameters() if not _is_lazy(p)]
    samples = {(p.dtype, p.device, p.requires_grad): (name, p) for name, p in parameters[::-1]}
    parts = list(model.named_modules())
    tables = [(plain_name(name), m.num_embeddings) for name, m in parts if _is_table(m)]
    maps = [vars(part)["hf_device_map"] for _, part in parts if vars(part).get("hf_device_map")]
    tokenizers = (v for v in context.in_reach() if _has_base(v, "PreTrainedTokenizerBase"))
    if maps:
        devices = tuple(dict.fromkeys(str(device) for device in maps[0].values()))
    else:
        devices = ()
    yield ModelFacts(
        type(dict(model._modules.items()).get("module", model)).__name__,
        sum(p.numel() for _, p in parameters),
        sum(p.numel() for _, p in parameters if p.requires_grad),
        tuple(tensor_facts(plain_name(n), p, parameter=True) for n, p in samples.values()),
        dict(tables[:MAX_TABLES]),
        next(map(len, tokenizers), None),
        devices,
        _adapter([part for _, part in parts]),
        _checkpoints_frozen_inputs([part for _, part in parts]),
    )


def _has_base(value: object, name: str) -> bool:
    return any(base.__name__ == name for base in type(value).__mro__)


def _is_table(module: Any) -> bool:
    return isinstance(module, sys.modules["torch"].nn.Embedding)


def _adapter(parts: list[Any]) -> Any:
    configs = [c for part in parts for c in (vars(part).get("peft_config") or {}).values()]
    if not configs:
        return "none"
    if all(config.inference_mode for config in configs):
        return "inference"
    return "trainable"


def _checkpoints_frozen_inputs(parts: list[Any]) -> bool:
    calls = [vars(part).get("_gradient_checkpointing_func") for part in parts]
    reentrant = any(getattr(call, "keywords", {}).get("use_reentrant") for call in calls)
    tables = [part for part in parts if _is_table(part)]
    return reentrant and not any(t.weight.requires_grad or t._forward_hooks for t in tables)


def bad_index(context: ErrorContext) -> Iterator[BadIndex]:
    if frame := context.frame_of(_FUNCTIONAL, "embedding", "embedding_bag"):
        ids, weight = (variables(frame)[name] for name in ("input", "weight"))
        name = context.name_of(weight).removesuffix(".weight")
        kinds = (kind for kind, words in _TABLE_KINDS.items() if re.search(words, _last(name)))
        if name:
            table = f"`{name}`"
        else:
            table = "the embedding"
        if weight.ndim == 2:
            yield from _outside(context, next(kinds, "index"), ids, len(weight), table)
    elif frame := context.frame_of(_FUNCTIONAL, "cross_entropy", "nll_loss"):
        scores, labels, ignored = (variables(frame)[n] for n in ("input", "target", "ignore_index"))
        if "out of bounds" in context.message or "assert" in context.message:
            classes, loss = scores.shape[min(1, scores.ndim - 1)], f"`{frame.f_code.co_name}`"
            yield from _outside(context, "label", labels, classes, loss, ignored)
    elif (sizes := _TWO_SIZES.search(context.message)) and context.running:
        # Models that slice a buffer of positions fail on its length instead of on an index.
        longer, rows = sorted(map(int, sizes.groups()), reverse=True)
        for name, part in context.running[-1].named_modules():
            if _is_table(part) and "pos" in _last(name) and part.num_embeddings == rows:
                yield BadIndex("position", longer - 1, rows, f"`{context.name_of(part, name)}`")


def _last(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _outside(
    context: ErrorContext, kind: Any, tensor: Any, size: int, table: str, ignored: int | None = None
) -> Iterator[BadIndex]:
    values = None
    if is_tensor(tensor):
        values = context.values(tensor)
    if values is None or values.is_floating_point():
        return
    if ignored is not None:
        values = values[values != ignored]
    if not values.numel():
        return
    for extreme in (values.max(), values.min()):
        if not 0 <= int(extreme) < size:
            yield BadIndex(kind, int(extreme), size, table)
            return


def lora_targets(context: ErrorContext) -> Iterator[LoraTargets]:
    frame = context.frame_of("/peft/tuners/", "inject_adapter")
    if frame is None:
        return
    model, config = variables(frame)["model"], variables(frame).get("peft_config")
    wanted = getattr(config, "target_modules", None) or ()
    layers = [
        name for name, part in model.named_modules() if _ADAPTABLE.search(type(part).__name__)
    ]
    available = Counter(map(_target_name, layers))
    if isinstance(wanted, str):
        names = (wanted,)
    else:
        names = tuple(sorted(wanted))
    yield LoraTargets(type(model).__name__, names, dict(available), isinstance(wanted, str))


def _target_name(name: str) -> str:
    """A layer of a Sequential is only told apart by its parent's name."""
    *parents, last = name.split(".")
    if last.isdigit():
        return ".".join([*parents[-1:], last])
    return last
