"""Finding the modalities that describe the same labelled cells, so that a tool gives one answer for them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from resvae._data.modalities import Data, get_modalities, match_cells

_MIN_SHARED_FRACTION = 0.5  # of the smaller modality; separate experiments share a few barcodes by chance


def group_paired_modalities(data: Data, labels: Mapping[str | None, pd.Categorical]) -> list[list[str | None]]:
    """Group the modalities that share most of their cells and agree on the `labels` of those cells."""
    modalities = get_modalities(data)

    def is_paired(first: str | None, second: str | None) -> bool:
        indices = match_cells(modalities[first].obs_names, modalities[second].obs_names)
        shared = pd.DataFrame({0: labels[first][indices[indices >= 0]], 1: labels[second][indices >= 0]}, dtype=object)
        shared = shared.dropna()
        cell_count = min(np.count_nonzero(labels[name].codes >= 0) for name in (first, second))
        return bool(len(shared) >= _MIN_SHARED_FRACTION * cell_count and (shared[0] == shared[1]).all())

    groups: list[list[str | None]] = []
    for name in labels:
        if group := next((group for group in groups if all(is_paired(other, name) for other in group)), None):
            group.append(name)
        else:
            groups.append([name])
    return groups
