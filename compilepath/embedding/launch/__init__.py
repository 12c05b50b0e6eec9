"""Runs the table kernels on a `TableSet`, in each language."""
