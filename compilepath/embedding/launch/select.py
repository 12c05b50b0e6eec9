"""Chooses the language that a set of tables is served in."""

import importlib.util

import torch

from compilepath.embedding.launch import Kernels, cpp

CHOICES = ("auto", "cpp", "triton", "fbgemm")


def check_choice(choice: str) -> str:
    if choice not in CHOICES:
        raise ValueError(f"kernels must be one of {', '.join(map(repr, CHOICES))}, not {choice!r}")
    if choice == "triton" and importlib.util.find_spec("triton") is None:
        raise ImportError("kernels='triton' needs Triton: pip install triton")
    return choice


def kernels_for(choice: str, device: torch.device) -> Kernels | None:
    """FBGEMM's kernels serve only its own modules, so here that choice is as "auto"."""
    if device.type == "cpu" and choice != "triton":
        return cpp
    if device.type not in ("cpu", "cuda") or choice == "cpp":
        return None
    from compilepath.embedding.launch.triton import checked

    return checked
