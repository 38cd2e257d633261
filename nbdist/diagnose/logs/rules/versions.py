"""Telling a library's changed API from a slip in the script."""

import re

from nbdist.diagnose.causes.removals import successor
from nbdist.diagnose.logs.parse.frames import LIBRARIES, is_library
from nbdist.diagnose.logs.parse.tracebacks import Raised

_LIBRARY = rf"'(?:{LIBRARIES})\b"
_TOOLING = r"'(?:distutils|setuptools|pkg_resources|pkgutil|collections|google\.protobuf|PIL)\b"
_LIBRARY_OBJECT = (
    r"'(?:\w*DeepSpeed\w*Optimizer\w*|\w*Trainer|(?:Seq2Seq)?TrainingArguments|DynamicCache"
    r"|Accelerator(?:State)?|PartialState|GenerationConfig|DummyOptim|FieldInfo"
    r"|_OpNamespace' '\w+)' (?:object )?has"
)
_CHANGES_OFTEN = (
    r"\w(?:Config|Processor|Tokenizer(?:Fast)?|Attention\d?|RotaryEmbedding|ForCausalLM)' object"
)
_PLAIN_OBJECT = re.compile(
    r"'(?:NoneType|str|int|float|bool|list|tuple|dict|set|function|Tensor|Namespace|numpy\.\w+"
    r"|(?:Distributed)?DataParallel|(?:collections\.)?OrderedDict)' object"
)
_DEMAND = (
    rf"(?i)(?:requires?|needs?|upgrade|update|install) (?:\S+ ){{0,4}}`?(?:py)?(?:{LIBRARIES})"
    r"\W+(?:version\W+)?(?:to |at least )?v?\d+\.\d|requires at least version|lease upgrade"
    r"|(?:version|API) mismatch|incompatible version|compiled against (?:API|ABI)"
    r"|[<>=]= ?\d+\.\d.{0,60}(?:is required|incompatible)|is now removed|no longer supported"
    r"|(?:has been|was) (?:removed|moved|renamed) (?:in|to|since|from) "
    # What an old Python makes of newer annotations.
    r"|for \|: '(?:type|_\w+|types\.\w+)'|'(?:type|ABCMeta)' object is not subscriptable"
)
_LIBRARY_CALL = re.compile(r"Train\w*\(|Config\(|Accelerator\(|torch\.|dist\.|from_pretrained")


def is_api_change(raised: Raised, text: str) -> bool:
    in_library = bool(raised.frames) and is_library(raised.frames[-1])
    if raised.name in ("ImportError", "ModuleNotFoundError") or "Failed to import" in text:
        if "cannot import name" in text:
            return "circular" not in text and bool(
                in_library or re.search(f"-packages|from {_LIBRARY}", text)
            )
        return bool(
            re.search(rf"named {_LIBRARY}\.|[Uu]pgrade|[>=]= ?\d|version|\.so[.\d]*: cannot", text)
        )
    if raised.name == "AttributeError" and "has no attribute" in text:
        named = re.search(f"module (?:{_LIBRARY}|{_TOOLING})|{_LIBRARY_OBJECT}", text)
        # A module's `__getattr__` raises for whoever asked, so only the frames above it tell.
        asking = [frame for frame in raised.frames if not frame.function.startswith("__getattr")]
        if not asking or len(asking) < len(raised.frames):
            named = named or re.search(_CHANGES_OFTEN, text)
        return bool(named) or (any(map(is_library, asking[-1:])) and not _PLAIN_OBJECT.search(text))
    if raised.name == "TypeError" and "unexpected keyword argument" in text:
        if re.search(r"forward\(\).*'(?:labels|input_ids|attention_mask|\w+_ids)'", text):
            return False
        return in_library or not raised.frames or bool(_LIBRARY_CALL.search(raised.frames[-1].code))
    if raised.name == "TypeError" and "positional argument" in text:
        # An override that no longer fits the method of Trainer's that it replaces.
        return bool(re.search(r"Trainer\.\w+\(\) takes", text)) or (
            in_library and "forward()" not in text
        )
    if raised.name == "NameError":  # a library's guarded import failed, or its patch no longer fits
        return in_library
    if unused := re.search(r"not used by the HfArgumentParser: (.*)", text):
        return any(successor("Arguments", name) for name in re.findall(r"\w+", unused[1]))
    return raised.name.endswith("VersionConflict") or bool(re.search(_DEMAND, text))
