"""Exports a model as one program of ATen operators."""

from compilepath.export.trace import export

__all__ = ["export"]
