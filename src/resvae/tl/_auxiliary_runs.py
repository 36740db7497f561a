"""Ensembles on labels that the user's object does not hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._config import Config
from resvae._data.design import Design
from resvae._data.factors import Factor, combine_codes
from resvae._data.matrix import Matrix, choose_matrix
from resvae._data.modalities import Data, as_list, get_modalities, get_modality_option, get_obs_column
from resvae._data.nuisance import encode_nuisance_factor
from resvae._ensemble.job import prepare_job
from resvae._ensemble.options import Options
from resvae._ensemble.run import run_job
from resvae._inference.selection import is_count
from resvae._messages import check_choice
from resvae._storage.result import Result

_MATRIX_OPTIONS = ("layer", "use_raw", "mask_var")
_TRAINING_OPTIONS = ("batch_key", "n_members", "config", "aggregation", "cutoff", "fdr")
_MACHINE_OPTIONS = ("n_jobs", "accelerator", "devices", "checkpoint_dir")
_MIN_SAMPLED_CELLS = 20  # two halves that can each be split again


@dataclass(frozen=True)
class AuxiliaryRuns:
    """Some cells of a matrix, and how to train on them."""

    matrix: Matrix
    cells: np.ndarray
    nuisance: list[Factor]
    options: Options

    @classmethod
    def from_options(
        cls, data: Data, modality: str | None, cells: np.ndarray, options: dict[str, Any], seed: int
    ) -> AuxiliaryRuns:
        """Check `options`, which are those of :func:`resvae.tl.ensemble`."""
        for name in options:
            check_choice("option", name, (*_MATRIX_OPTIONS, *_TRAINING_OPTIONS, *_MACHINE_OPTIONS))
        chosen = {name: get_modality_option(data, modality, value) for name, value in options.items()}
        where = {name: chosen.pop(name) for name in _MATRIX_OPTIONS if name in chosen}
        batch_keys = as_list(chosen.pop("batch_key", None))
        nuisance = [encode_nuisance_factor(name, get_obs_column(data, modality, name)) for name in batch_keys]
        matrix = choose_matrix(get_modalities(data, modality)[modality], **where)
        chosen.setdefault("config", Config.linear())
        return cls(matrix, cells, nuisance, Options(seed=seed, **chosen))

    def read_counts(self) -> sparse.csr_array:
        """Read the cells' counts."""
        return sparse.vstack(
            [block[self.cells[run]] for run, block in self.matrix.iterate_count_blocks()], format="csr"
        )

    def get_batch_codes(self) -> np.ndarray:
        """Return a number for each cell's combination of batches."""
        codes = [factor.codes[self.cells] + 1 for factor in self.nuisance if factor.role == "batch"]
        return combine_codes([np.zeros(np.count_nonzero(self.cells), int), *codes])

    def fit_ensemble(self, factor: Factor) -> Result:
        """Train on a factor over all of the matrix's cells."""
        job = prepare_job(
            self.matrix, Design((replace(factor, role="compared"), *self.nuisance), self.cells), self.options
        )
        batch_key = [nuisance.name for nuisance in self.nuisance] or None
        columns = {factor.name: factor.name}
        return run_job(job, {"groupby": [factor.name], "memberships": None, "batch_key": batch_key, "columns": columns})


def sample_cells(groups: np.ndarray, max_cells: int, generator: np.random.Generator) -> np.ndarray:
    """Mask at most `max_cells` random cells of each group. Cells with a negative group are left out."""
    if not is_count(max_cells) or max_cells < _MIN_SAMPLED_CELLS:
        raise ValueError(f"max_cells must be a whole number of at least {_MIN_SAMPLED_CELLS}, not {max_cells!r}.")
    ranks = pd.Series(generator.random(len(groups))).groupby(groups).rank(method="first")
    return (ranks.to_numpy() <= max_cells) & (groups >= 0)


def get_selected_indices(result: Result) -> dict[str, np.ndarray]:
    """Return the positions of each label's selected features."""
    return {name: result.get_ranking(row, selected=True) for row, name in enumerate(result.groups["group"])}
