"""Notes a load that raised nothing, and left the model much as it was."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from nbdist.common.weight_names import same_but_for_nesting, unwrapped
from nbdist.protocol.files import LoadedAlone, LoadMissed
from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.zero import GATHER
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.core.tensor_files import READERS
from nbdist.rank.files.callers import caller_of, is_guarded
from nbdist.rank.introspect.frames import outwards, user_frame, users_line
from nbdist.rank.introspect.shards import sharded_parameters
from nbdist.rank.introspect.tensors import plain, unobserved

FEATURE = "Checking what is loaded"
NEXT_TO_NOTHING = 0.05  # of the tensors that could have matched
NAMES_SHOWN = 3
MOST_NOTES = 8


@dataclass
class _Load:
    offered: int
    matched: int
    missing: list[str]
    unexpected: list[str]
    renamed: dict[str, str]  # from the checkpoint's name to the model's

    @property
    def missed(self) -> bool:
        """A new head or a part of a checkpoint is deliberate. A wrapper's prefix never is."""
        if not self.missing:
            return False
        if self.matched <= NEXT_TO_NOTHING * min(self.offered, self.matched + len(self.missing)):
            return True
        wrapped = any(unwrapped(old) == unwrapped(new) for old, new in self.renamed.items())
        return wrapped or len(self.renamed) > self.offered / 2


class LoadWatch(Observer):
    """A miss is reported when the model is next used, since the script may try other names."""

    def install(self) -> None:
        self._pending: list[tuple[LoadMissed, set[int]]] = []  # with the ids of the tensors
        self._last_match: tuple[int, Frame | None] | None = None  # the model's id, and the line
        self._reported: set[Frame | None] = set()
        self._file: tuple[CodeType, list[str]] | None = None  # who last read one, and its keys
        self._alone: tuple[weakref.ref[Any], Frame | None] | None = None  # the model and the line
        patch = self.runtime.patch
        patch("torch.nn.modules.module", "Module.load_state_dict", self._load, FEATURE)
        pretrained = "PreTrainedModel._load_pretrained_model"
        patch("transformers.modeling_utils", pretrained, self._load_pretrained, FEATURE)
        for module, name, _ in READERS:
            patch(module, name, self._read, FEATURE)

    def _read(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        content = call(*args, **kwargs)
        if self.runtime.in_script and isinstance(content, dict):
            caller = caller_of(sys._getframe())
            if caller is not None and caller.direct:
                weights = content.get(_entry_with_weights(content), content)
                self._file = (caller.frame.f_code, [k for k in weights if isinstance(k, str)])
        return content

    def _load(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if self.runtime.observing:
            self._safely(self._after_load, call, args, kwargs, result)
        return result

    def _load_pretrained(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if self.runtime.observing:
            self._safely(self._after_pretrained, [*args, *kwargs.values()], result)
        return result

    def _safely(self, method: Callable[..., None], *args: Any) -> None:
        try:
            with unobserved():
                method(*args)
        except Exception as error:
            self.runtime.switch_off(FEATURE, error)

    def _after_load(self, call: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._note_if_alone(args[0])
        file, self._file = self._file, None
        missing, unexpected = list(result.missing_keys), list(result.unexpected_keys)
        if not (missing or unexpected or file or self._pending):
            return
        arguments = arguments_of(call, args, kwargs)
        model, given, *_ = arguments.values()
        if "prompt_embeddings" in given or (not given and _is_librarys_own_load(sys._getframe(1))):
            return  # peft loads a prompt by hand afterwards
        tensors = _tensors_of(model)
        # Merging a checkpoint into the model's own state dict hides the keys that did not match.
        own = [key for key in given if _same_memory(given[key], tensors.get(unwrapped(key)))]
        if arguments.get("assign"):  # the model has taken the given tensors for its own
            own = []
        unused = unexpected or _keys_left_out(file, given)
        renamed = same_but_for_nesting(unused, [*missing, *own])
        passed_back = set(own) & set(renamed.values())
        matched = len(given) - len(unexpected) - len(own if passed_back else ())
        missing += sorted(passed_back)
        load = _Load(matched + len(unused), matched, missing, unused, renamed)
        self._judge(model, load, tensors, _entry_with_weights(given))

    def _after_pretrained(self, arguments: list[Any], result: Any) -> None:
        model = next(a for a in arguments if isinstance(a, sys.modules["torch"].nn.Module))
        self._note_if_alone(model)
        info = result[0]
        if hasattr(info, "missing_keys"):
            lists = (info.missing_keys, info.unexpected_keys, [k for k, *_ in info.mismatched_keys])
        else:  # before transformers 5
            lists = (result[1], result[2], [])
        missing, unexpected, resized = map(sorted, lists)
        if unexpected or resized:  # under FSDP, all ranks but one may leave the loading to that one
            renamed = same_but_for_nesting(unexpected, missing)
            missing, unexpected = [*missing, *resized], [*unexpected, *resized]
            matched = len(dict(model.named_parameters()).keys() - set(missing))
            load = _Load(matched + len(unexpected), matched, missing, unexpected, renamed)
            self._judge(model, load, _tensors_of(model), None)

    def _note_if_alone(self, model: Any) -> None:
        if not self.runtime.stages.step and is_guarded(sys._getframe()):
            self._alone = (weakref.ref(model), users_line())
        elif self._alone is not None and self._alone[0]() is model:  # now all ranks load it
            self._alone = None

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        as_bytes = (call.origin, call.op) == (GATHER, "broadcast")  # from its `modifier_rank`
        if as_bytes or "float" in call.dtype:  # it may carry the weights
            self._alone = None

    def _report_load_alone(self) -> None:
        if self._alone is None:
            return
        model, where = self._alone[0](), self._alone[1]
        roots = (root for root in self.runtime.wrappers if model in root.modules())
        if weight := next((w for root in roots for w in sharded_parameters(root)), None):
            self.runtime.emit(LoadedAlone(where, weight.scheme))

    def _judge(self, model: Any, load: _Load, tensors: dict[str, Any], entry: str | None) -> None:
        where = users_line()
        if not load.missed:
            loaded = set(map(id, tensors.values())) - _ids(tensors, load.missing)
            self._pending = [
                (note, left)
                for note, left in self._pending
                if len(left & loaded) < len(left) / 2
                and not (note.where == where and left & loaded)
            ]
            self._last_match = (id(model), where)
        elif self._last_match != (id(model), where):  # or this is a loop over a model's files
            note = LoadMissed(
                type(model).__name__,
                where,
                self.runtime.stages.position(),
                load.offered,
                load.matched,
                tuple([*load.renamed.values()] or load.missing)[:NAMES_SHOWN],
                tuple([*load.renamed] or load.unexpected)[:NAMES_SHOWN],
                next(iter(load.renamed.items()), None),
                entry,
            )
            left = _ids(tensors, load.renamed.values() or load.missing)
            self._pending = [*self._pending[-MOST_NOTES:], (note, left)]

    def _report(self) -> None:
        pending, self._pending, self._file, self._last_match = self._pending, [], None, None
        for note, _ in pending:
            if note.where not in self._reported and len(self._reported) < MOST_NOTES:
                self._reported.add(note.where)
                self.runtime.emit(note)

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._report()
        self._report_load_alone()

    def before_backward(self, tensors: Any) -> None:
        self._report()

    def failed(self, error: BaseException) -> None:
        self._report()

    def finished(self) -> None:
        self._report()


def _tensors_of(model: Any) -> dict[str, Any]:
    """Not from `state_dict`, which is a collective under FSDP."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {unwrapped(name): tensor for name, tensor in named}


def _ids(tensors: dict[str, Any], names: Iterable[str]) -> set[int]:
    return {id(tensors[name]) for name in map(unwrapped, names) if name in tensors}


def _same_memory(given: Any, own: Any) -> bool:
    if own is None or not isinstance(given, sys.modules["torch"].Tensor):
        return False
    given, own = plain(given), plain(own)
    return given is not None and own is not None and given.data_ptr() == own.data_ptr()


def _entry_with_weights(checkpoint: Mapping[Any, Any]) -> str | None:
    tensor = sys.modules["torch"].Tensor
    for key, entry in checkpoint.items():
        if isinstance(entry, dict) and isinstance(next(iter(entry.values()), None), tensor):
            return str(key)
    return None


def _keys_left_out(file: tuple[CodeType, list[str]] | None, given: Mapping[str, Any]) -> list[str]:
    """Of the file that the calling function has just read, unless it copies tensors by hand."""
    frame = user_frame(sys._getframe())
    if file is None or frame is None or file[0] is not frame.f_code or "copy_" in file[0].co_names:
        return []
    if any(key in given for key in file[1]):
        return []
    return file[1]


def _is_librarys_own_load(frame: FrameType) -> bool:
    """Some load an empty dict to run hooks. peft passes on what it found in the adapter's file."""
    caller = caller_of(frame)
    by_peft = any("/peft/" in outer.f_code.co_filename for outer in outwards(frame))
    return not by_peft and not (caller and caller.direct)
