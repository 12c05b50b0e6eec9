"""One line of the doctor's report."""

import os
import shlex
import sys
from dataclasses import dataclass
from enum import Enum


class Level(Enum):
    OK = "ok"
    WARNING = "warning"  # it runs, but not at its best or not as tested
    PROBLEM = "problem"


@dataclass(frozen=True)
class Diagnosis:
    level: Level
    subject: str
    text: str
    commands: tuple[str, ...] = ()

    def __str__(self) -> str:
        commands = (f"{'':19}$ {command}" for command in self.commands)
        return "\n".join([f"{self.level.value:9}{self.subject:10}{self.text}", *commands])


def pip(*arguments: str) -> str:
    """Names the interpreter, because a bare `pip` may belong to another environment."""
    return shlex.join([os.path.abspath(sys.executable), "-m", "pip", *arguments])
