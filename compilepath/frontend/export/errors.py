"""The error that export raises."""


class ExportError(RuntimeError):
    """A model cannot be written as one program of ATen operators."""
