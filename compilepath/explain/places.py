"""Words places in the user's code, and inputs, as the user knows them."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from traceback import FrameSummary

from compilepath._compat.compiler import readable
from compilepath._compat.observe import Stack
from compilepath.explain.calls import Target

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu")


def locate(stack: Stack) -> str:
    """The innermost line of the user's own; failing that, of a library's model."""
    folders = [str(Path(file).parent) + os.sep for name in _LIBRARIES if (file := _file_of(name))]
    frames = [frame for frame in stack if not frame.filename.startswith((_OURS, folders[0], "<eval", "<frozen"))]
    own = [frame for frame in frames if not frame.filename.startswith(tuple(folders)) and not _is_pythons(frame)]
    if not frames:
        return ""
    frame = (own or frames)[-1]
    path = frame.filename.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.lineno}" + (f": {frame.line}" if frame.line else "")


def _file_of(library: str) -> str | None:
    return getattr(sys.modules.get(library), "__file__", None)


def _is_pythons(frame: FrameSummary) -> bool:
    return frame.filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in frame.filename


def spell(text: str, target: Target) -> str:
    """Dynamo's names for inputs, with the model's own names for its arguments."""
    text = readable(text)
    text = re.sub(r"\bfunction\b", "model", text)
    text = re.sub(r"(?<![\w.])args\[(\d+)\]", lambda found: target.argument_name(int(found[1])), text)
    text = re.sub(r"\._compilepath\['([^']*)'\]\.size\(\)\[0\]", r"['\1'].lengths().size(0)", text)
    text = re.sub(r"\._(values|lengths|offsets|weights|inverse_indices)\b", r".\1()", text)
    return re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)", text)
