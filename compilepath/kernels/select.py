"""Chooses the language that a set of tables is served in."""

import torch

from compilepath.kernels.cpp import launch as cpp
from compilepath.kernels.tables import Kernels

CHOICES = ("auto", "cpp")


def check_choice(choice: str) -> str:
    if choice not in CHOICES:
        raise ValueError(f"kernels must be one of {', '.join(map(repr, CHOICES))}, not {choice!r}")
    return choice


def kernels_for(choice: str, device: torch.device) -> Kernels | None:
    return cpp if device.type == "cpu" else None
