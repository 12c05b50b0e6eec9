"""Runs the project's scripts in this process, which spares each the import of torch."""

import runpy
import sys
from pathlib import Path
from unittest import mock

from torch._dynamo import symbolic_convert

ROOT = Path(__file__).parents[1]


def run_script(path, *arguments):
    symbolic_convert._import_module.cache_clear()  # or Dynamo would guard on an earlier script's globals
    path = ROOT / path
    with mock.patch.multiple(sys, argv=[str(path), *map(str, arguments)], path=[str(path.parent), *sys.path]):
        return runpy.run_path(str(path), run_name="__main__")


def import_script(path):
    """The names that a script defines."""
    path = ROOT / path
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        return runpy.run_path(str(path))
