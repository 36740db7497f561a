"""The regression bases on which genes and peaks are compared: labels and latent values, free of nuisance effects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._data.design import Design
from resvae._data.factors import combine_codes, encode_one_hot
from resvae._stats.least_squares import Regression, orthonormalize, stack_columns


@dataclass(frozen=True)
class LinkDesign:
    """The design matrices of the paired cells."""

    groups: pd.DataFrame
    """The `factor` and `group` of each column of `memberships`."""
    memberships: sparse.csr_array
    nuisance: sparse.csr_array
    """An intercept, samples, batches, covariates, and a quadratic in each modality's log library size."""
    strata: np.ndarray
    """A code for each combination of labels, sample and batch."""
    within_regression: Regression
    """Removes all of the above, each stratum's mean, and each label's own dependence on library size."""

    @classmethod
    def from_design(cls, design: Design, cells: np.ndarray, library_sizes: np.ndarray) -> LinkDesign:
        """Build the matrices for `cells`, which are indices. `library_sizes` is those cells by modalities."""
        factors = design.get_factors("compared", "within")
        blocks = [*design.get_factors("batch", "covariate"), *([] if design.samples is None else [design.samples])]
        depth = np.log(library_sizes) - np.log(library_sizes).mean(axis=0)
        depth_terms = np.hstack([depth, depth**2])
        memberships = stack_columns([factor.memberships[cells] for factor in factors])
        intercept = np.ones((len(cells), 1))
        nuisance = stack_columns([intercept, depth_terms, *(factor.memberships[cells] for factor in blocks)])
        strata = combine_codes([factor.codes[cells] for factor in [*factors, *blocks]])
        slopes = [memberships.multiply(term[:, None]) for term in depth_terms.T]
        within = stack_columns([encode_one_hot(strata, strata.max() + 1), nuisance, memberships, *slopes])
        groups = [(factor.name, label) for factor in factors for label in factor.labels]
        return cls(pd.DataFrame(groups, columns=["factor", "group"]), memberships, nuisance, strata, Regression(within))

    def compute_label_residuals(self) -> np.ndarray:
        """Return the memberships without what the nuisance terms explain."""
        return Regression(self.nuisance).compute_residuals(self.memberships.toarray())

    def build_basis(self, latent: np.ndarray, cells: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Return an orthonormal basis, over `cells`, of the memberships and `latent` without nuisance effects."""
        columns = np.hstack([self.memberships[cells].toarray(), latent[cells]])
        scale = np.maximum(np.linalg.norm(columns, axis=0), np.finfo(float).tiny)
        return orthonormalize(Regression(self.nuisance[cells]).compute_residuals(columns / scale))
