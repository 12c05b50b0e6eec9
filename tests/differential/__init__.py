"""Draws models, optimizers, entry points, batches and changes between steps, and compares training with eager's.

`make differential` runs one seed after another; see docs/testing.md.
"""
