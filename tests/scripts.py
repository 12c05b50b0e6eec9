"""Runs the project's scripts in this process, which spares each the import of torch."""

import runpy
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]


def run_script(path, *arguments):
    path = ROOT / path
    with mock.patch.multiple(sys, argv=[str(path), *map(str, arguments)], path=[str(path.parent), *sys.path]):
        return runpy.run_path(str(path), run_name="__main__")


def import_script(path):
    """The names that a script defines."""
    path = ROOT / path
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        return runpy.run_path(str(path))
