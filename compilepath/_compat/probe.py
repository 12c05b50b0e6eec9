"""Finds a private torch API, or says which one has gone."""

import pkgutil
from typing import Any

import torch

from compilepath.errors import UnsupportedTorchError


def require(name: str) -> Any:
    """The object at `package.module:attribute.path`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorchError(
            f"torch {torch.__version__} has no {name}, which compilepath needs. "
            "Install a supported release: pip install torch==2.13.0"
        ) from error
