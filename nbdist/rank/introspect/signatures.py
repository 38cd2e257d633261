"""The arguments of each `c10d` operator that must be the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.rank.introspect.tensors import short_dtype

# For each operator: its public name, and the argument that holds this rank's part.
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "reduce_scatter_": ("reduce_scatter", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "outputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", "tensor"),
    "monitored_barrier_": ("monitored_barrier", "tensor"),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}

# These take a list with one tensor per rank, whose sizes may differ on purpose.
_PER_RANK = {"allgather_": "output_tensors", "reduce_scatter_": "input_tensors"}
_REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_MAX_SHAPES = 8


@dataclass(slots=True)
class Signature:
    op: str
    shapes: tuple[tuple[int, ...], ...] = ()  # empty where they are free to differ
    dtype: str = ""
    reduce: str = ""
    peer: int | None = None  # within the group
    tag: int = 0
    asynchronous: bool | None = None  # None: the operator does not say
    gpu: int | None = None
    timeout: float | None = None  # seconds, if the call has one of its own
    tensors: list[Any] = field(default_factory=list)


def signature_of(operator: str, given: dict[str, Any]) -> Signature:
    op, argument = OPERATORS[operator]
    tensors = _listed(given[argument])
    signature = Signature(op, asynchronous=given.get("async_op"), tag=given.get("tag", 0))
    if tensors and tensors[0].is_cuda:
        signature.gpu = tensors[0].device.index
    signature.peer = given.get("root_rank", given.get("dst", given.get("src")))
    if (milliseconds := given.get("timeout", -1)) > 0:
        signature.timeout = milliseconds / 1000
    if op.endswith("barrier") or not tensors:
        return signature
    signature.tensors = _inputs(given) if op == "reduce_scatter" else tensors
    signature.dtype = short_dtype(tensors[0])
    if _sizes_must_match(operator, given):
        signature.shapes = tuple(tuple(tensor.shape) for tensor in tensors[:_MAX_SHAPES])
    if which := getattr(given.get("reduce_op"), "op", None):  # torch 2.6 does not say
        signature.reduce = _REDUCE_OPS[which()]
    return signature


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _inputs(given: dict[str, Any]) -> list[Any]:
    """What a reduce_scatter is given. Its output holds nothing yet."""
    inputs = next(value for name, value in given.items() if name.startswith("input"))
    return [tensor for part in _listed(inputs) for tensor in _listed(part)]


def _sizes_must_match(operator: str, given: dict[str, Any]) -> bool:
    if operator in _PER_RANK:
        parts: Sequence[Any] = given[_PER_RANK[operator]][0]
        return len({part.numel() for part in parts}) <= 1
    return operator != "alltoall_" and not given.get("input_split_sizes")
