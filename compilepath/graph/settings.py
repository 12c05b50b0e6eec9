"""Compiled modules that 0.1.0 pickled name this class here."""

from compilepath.compiler.settings import Settings

__all__ = ["Settings"]
