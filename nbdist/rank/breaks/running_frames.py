"""Lets a frame that is already running go on in other code, on CPython 3.11 only.

There, one Python function calls another within the same C call, and on its return reads its own
code and position from its frame again. So both can be exchanged while that call lasts. 3.10 keeps
them in C variables, and 3.12 has `sys.monitoring`.
"""

import ctypes
import dis
import functools
import inspect
import sys
from types import CodeType, FrameType

SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] == (3, 11)

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _InterpreterFrame(ctypes.Structure):
    """The start of `_PyInterpreterFrame`, from Include/internal/pycore_frame.h."""

    _fields_ = (
        ("f_func", ctypes.c_void_p),
        ("f_globals", ctypes.c_void_p),
        ("f_builtins", ctypes.c_void_p),
        ("f_locals", ctypes.c_void_p),
        ("f_code", ctypes.c_void_p),
        ("frame_obj", ctypes.c_void_p),
        ("previous", ctypes.c_void_p),
        ("prev_instr", ctypes.c_void_p),
        ("stacktop", ctypes.c_int),
        ("is_entry", ctypes.c_bool),  # it was called from C
    )


def switch_callers_code(callee: FrameType, code: CodeType) -> bool:
    """On the frames' own thread. `code` is the caller's, with more statements. False if unsafe."""
    caller = callee.f_back
    if not SUPPORTED or caller is None or not _fits(code, caller.f_code):
        return False
    inner, outer = _inside(callee), _inside(caller)
    expected = (id(caller), id(caller.f_code), _address(caller.f_code, caller.f_lasti))
    if (outer.frame_obj, outer.f_code, outer.prev_instr) != expected:
        return False
    if inner.is_entry or inner.previous != ctypes.addressof(outer):
        return False
    offset = _same_call(caller.f_code, caller.f_lasti, code)
    if offset is None:
        return False
    address = _address(code, offset)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    outer.f_code, outer.prev_instr = id(code), address  # no thread can run between the two
    return True


def _fits(new: CodeType, old: CodeType) -> bool:
    names = ("co_varnames", "co_cellvars", "co_freevars", "co_flags")
    same = all(getattr(new, name) == getattr(old, name) for name in names)
    return same and new.co_stacksize <= old.co_stacksize and not old.co_flags & _SUSPENDS


def _inside(frame: FrameType) -> _InterpreterFrame:
    after_f_back = id(frame) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
    return _InterpreterFrame.from_address(ctypes.c_void_p.from_address(after_f_back).value or 0)


def _address(code: CodeType, offset: int) -> int:
    return id(code) + CodeType.__basicsize__ + offset


@functools.lru_cache(maxsize=256)
def _same_call(old: CodeType, offset: int, new: CodeType) -> int | None:
    """By its place in the source. A call that was compiled twice, as in a `finally`, has none."""
    call = [each for each in dis.get_instructions(old) if each.offset <= offset][-1]

    def copies(code: CodeType) -> list[int]:
        instructions = dis.get_instructions(code)
        wanted = ("CALL", call.arg, call.positions)
        return [
            each.offset
            for each in instructions
            if (each.opname, each.arg, each.positions) == wanted
        ]

    if copies(old) != [call.offset] or len(found := copies(new)) != 1:
        return None
    return found[0] + offset - call.offset
