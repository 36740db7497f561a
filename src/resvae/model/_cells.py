"""From scvi-tools' minibatches of cells to what the module computes with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse, stats
from scvi import REGISTRY_KEYS
from torch import Tensor, nn
from torch.utils.data import default_convert

from resvae._data.scale import Kind, Scale
from resvae._stats.linear_model import to_dense

from ._fields import CODED

_MAX_TABULATED_RATE = 50  # the variance of a Poisson count's root is within 1% of its limit from here


class CellReader(nn.Module):
    """Select the model's features from the counts, and turn the fields into memberships of the model's labels.

    `widths` has each field's numbers of labels by factor. `is_kept` masks the model's among all those labels.
    """

    features: Tensor
    labels: Tensor

    def __init__(self, detected: np.ndarray, widths: Mapping[str, Sequence[int]], is_kept: np.ndarray) -> None:
        super().__init__()
        self.widths = widths
        self.register_buffer("features", torch.from_numpy(np.flatnonzero(detected)), persistent=False)
        self.register_buffer("labels", torch.from_numpy(np.flatnonzero(is_kept)), persistent=False)

    def forward(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the counts and the memberships."""
        counts, parts = tensors[REGISTRY_KEYS.X_KEY].to(self.features.device).to_dense()[:, self.features], []
        for key, widths in self.widths.items():
            field = tensors[key].to(counts.device)
            if key in CODED:
                parts += [field[:, [i]] == torch.arange(width, device=field.device) for i, width in enumerate(widths)]
            else:
                parts.append(field.nan_to_num())
        return counts.clamp_min(0), torch.cat([part.to(counts) for part in parts], dim=1)[:, self.labels]


def convert_roots_to_rates(mean_roots: np.ndarray) -> np.ndarray:
    """Return the Poisson rates whose counts have these mean square roots.

    Squaring would be far off, since the mean root of a rare count is close to its rate and not to the rate's root.
    """
    rates, counts = np.linspace(0, 1, 500) ** 3 * _MAX_TABULATED_RATE, np.arange(3 * _MAX_TABULATED_RATE)
    means = stats.poisson.pmf(counts, rates[:, None]) @ np.sqrt(counts)
    return np.square(mean_roots) + np.interp(mean_roots, means, rates - means**2).astype(np.float32)


def collate_counts(scale: Scale, arrays: dict[str, Any]) -> dict[str, Tensor]:
    """Collate a minibatch, with any normalisation of its values undone."""
    values = arrays[REGISTRY_KEYS.X_KEY]
    if scale.logs or scale.kind is not Kind.COUNTS:
        values = scale.to_counts(*scale.clean_block(sparse.csr_array(values, dtype=np.float32)))
    return default_convert(arrays | {REGISTRY_KEYS.X_KEY: to_dense(values).astype(np.float32, copy=False)})
