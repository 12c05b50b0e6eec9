"""Draws models, optimizers, entry points, batches and changes between steps, and compares training with eager's.

`python -m differential --minutes 60`, from the tests' folder, runs one seed after another.
"""
