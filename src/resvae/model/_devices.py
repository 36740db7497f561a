"""Turning Lightning's `accelerator` and `devices` into torch devices."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from resvae._config import ACCELERATORS
from resvae._messages import check_choice

type Devices = str | int | Sequence[int]


def choose_devices(accelerator: str, devices: Devices) -> list[str]:
    """Return the devices to train on. `"auto"` takes the first CUDA device if there is one, and the CPU otherwise."""
    check_choice("accelerator", accelerator, ACCELERATORS)
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if accelerator == "cpu" or (accelerator == "auto" and not n_gpus):
        return ["cpu"]
    if accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
        return ["mps"]
    if accelerator == "mps" or not n_gpus:
        raise ValueError(f"accelerator={accelerator!r}, but torch finds no such GPU. Use accelerator='cpu'.")
    if isinstance(devices, str):
        check_choice("devices setting", devices, ("auto",))
        return ["cuda:0"]
    indices = range(n_gpus if devices == -1 else devices) if isinstance(devices, int) else devices
    if not indices or not set(indices) <= set(range(n_gpus)):
        raise ValueError(f"devices={devices!r}, but torch finds {n_gpus} GPUs, numbered from 0.")
    return [f"cuda:{index}" for index in indices]


def get_free_bytes(device: str) -> int:
    """Return the free memory of a GPU."""
    return torch.mps.recommended_max_memory() if device == "mps" else torch.cuda.mem_get_info(device)[0]
