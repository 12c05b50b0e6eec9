"""Names a value that makes a model compile again and again."""

import re
from collections import Counter

from compilepath._compat.compiler import readable
from compilepath.errors import warn_slow

_COMPILATIONS_BEFORE_WARNING = 4


class Recompiles:
    """Dynamo's cache refers to this, so it must not refer to the model."""

    def __init__(self) -> None:
        self._failed: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def note_failed_guard(self, reason: str) -> None:
        """Before a compilation, Dynamo gives one for each graph that it has."""
        condition, _, comments = reason.partition(": ")[2].partition("#")
        # A guard on a Python value compares it with a constant. Those on tensors and modes have few outcomes.
        if found := re.match(r"(?:len\()?([\w.\[\]']+)\)?(?:\.item\(\))? == ", readable(condition)):
            self._failed[found[1]] = self._failed.get(found[1]) or _line_in(comments)

    def note_compilation(self) -> None:
        failed, self._failed = self._failed, {}
        self._counts.update(failed.keys())
        for name, line in failed.items():
            if self._counts[name] + 1 == _COMPILATIONS_BEFORE_WARNING:
                warn_slow(
                    f"the model has been compiled {_COMPILATIONS_BEFORE_WARNING} times, once for each value of "
                    f"{name}{line}. If it keeps changing, hold it in a tensor, such as a buffer, and change that in "
                    "place.",
                    always=True,
                )


def _line_in(comments: str) -> str:
    """A guard that the compiler added names only the compiler's own line."""
    if frames := re.findall(r'File "(.*)", line (\d+), in .*\n *(.*)', comments):
        return " ({}:{}: {})".format(*frames[-1])
    found = re.search(r"(.*\S) +# (\S+:\d+) in ", comments)
    return f" ({found[2]}: {found[1].strip()})" if found else ""
