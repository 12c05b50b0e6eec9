"""Words places in the user's code, and inputs, as the user knows them."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from traceback import FrameSummary

from compilepath._compat.compiler import readable
from compilepath._compat.observe import Stack
from compilepath.compiler.nodes import OUR_FOLDER
from compilepath.explain.calls import CallTarget

_LIBRARIES = ("torchrec", "fbgemm_gpu")


def locate(stack: Stack) -> str:
    """The innermost line of the user's own, and the line of a library that it led to."""
    frames = _outside_torch(stack)
    own = [frame for frame in frames if not _in_library(frame)] or frames
    if not own:
        return ""
    place = _short(own[-1]) + (f": {own[-1].line}" if own[-1].line else "")
    return place if own[-1] is frames[-1] else f"{place} (in {_short(frames[-1])})"


def innermost(stack: Stack) -> str:
    return next((_short(frame) for frame in reversed(_outside_torch(stack))), "")


def _outside_torch(stack: Stack) -> list[FrameSummary]:
    hidden = (OUR_FOLDER, _folder_of("torch"), "<eval", "<frozen")
    return [frame for frame in stack if not frame.filename.startswith(hidden) and not _is_pythons(frame)]


def _in_library(frame: FrameSummary) -> bool:
    return any(frame.filename.startswith(_folder_of(name)) for name in _LIBRARIES if sys.modules.get(name))


def _folder_of(library: str) -> str:
    return str(Path(sys.modules[library].__file__ or library).parent) + os.sep


def _is_pythons(frame: FrameSummary) -> bool:
    return frame.filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in frame.filename


def _short(frame: FrameSummary) -> str:
    path = frame.filename.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.lineno}"


def spell(text: str, target: CallTarget) -> str:
    """Dynamo's names for inputs, with the model's own names for its arguments."""
    text = readable(text)
    text = re.sub(r"___stack\d+", "result", re.sub(r"\bfunction\b", "model", text))
    text = re.sub(r"(?<![\w.])args\[(\d+)\]", lambda found: target.argument_name(int(found[1])), text)
    text = re.sub(r"\._compilepath\['([^']*)'\]\.size\(\)\[0\]", r"['\1'].lengths().size(0)", text)
    text = re.sub(r"\._(values|lengths|offsets|weights|inverse_indices)\b", r".\1()", text)
    return re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)", text)
