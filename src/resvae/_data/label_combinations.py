"""The design matrix, whose leading columns are labels or combinations of labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from .design import Design, check_label_count
from .factors import Factor, combine_codes, encode_one_hot, find_first_indices


@dataclass(frozen=True)
class LabelCombinations:
    """The leading columns of the design matrix. Batches and covariates follow them."""

    labels: dict[str, list[str]]
    """Of each compared factor, and of `within`."""
    codes: np.ndarray
    """Combinations by those factors: the index of the label, or -1 where the factor is unspecified."""
    n_exclusive: int
    """Each cell is in exactly one of the first `n_exclusive` combinations."""

    def __len__(self) -> int:
        return len(self.codes)

    def get_codes(self, factor: str) -> np.ndarray:
        """Return each combination's label in one factor."""
        return self.codes[:, list(self.labels).index(factor)]


def build_label_combinations(design: Design, *, crossed: bool) -> tuple[LabelCombinations, sparse.csr_array]:
    """Return the combinations, and the usable cells' memberships of them and of the batches and covariates.

    With `crossed`, each combination of hard labels is a column, so that the decoder learns their interaction.
    Otherwise the factors are concatenated, as in the paper. A trend is crossed with `within`. Hard labels are ordered
    by their first cells, so that their names cannot affect training.
    """
    factors = design.get_factors("compared", "within")
    hard = [factor for factor in factors if factor.exclusive]
    crossed_factors = [hard] if hard and (crossed or design.get_factors("within")) else [[factor] for factor in hard]
    parts = [_encode_hard_columns(together, design.cells) for together in crossed_factors]
    parts += [_encode_soft_columns(factor, design) for factor in factors if not factor.exclusive]
    codes = np.vstack(
        [
            np.column_stack([by_factor.get(factor.name, np.full(part.shape[1], -1)) for factor in factors])
            for by_factor, part in parts
        ]
    )
    nuisance = [
        factor.memberships[design.cells]
        if factor.role == "covariate"
        else _encode_hard_columns([factor], design.cells)[1]
        for factor in design.get_factors("batch", "covariate")
    ]
    memberships = sparse.hstack([part for _, part in parts] + nuisance, format="csr")
    check_label_count(memberships.shape[1])
    labels = {factor.name: factor.labels.tolist() for factor in factors}
    return LabelCombinations(labels, codes, parts[0][1].shape[1] if hard else 0), memberships


def _encode_hard_columns(factors: list[Factor], cells: np.ndarray) -> tuple[dict[str, np.ndarray], sparse.csr_array]:
    codes = {factor.name: factor.codes[cells] for factor in factors}
    combination = combine_codes(list(codes.values()))
    first = find_first_indices(combination)
    return {name: by_cell[first] for name, by_cell in codes.items()}, encode_one_hot(combination, len(first))


def _encode_soft_columns(factor: Factor, design: Design) -> tuple[dict[str, np.ndarray], sparse.csr_array]:
    memberships, label_count = factor.memberships[design.cells], len(factor.labels)
    if not (within := design.get_factors("within")):
        return {factor.name: np.arange(label_count)}, memberships
    entries = memberships.tocoo()
    column, pairs = pd.factorize(within[0].codes[design.cells][entries.row] * label_count + entries.col)
    levels, labels = np.divmod(pairs, label_count)
    crossed = sparse.csr_array((entries.data, (entries.row, column)), (memberships.shape[0], len(pairs)))
    return {within[0].name: levels, factor.name: labels}, crossed
