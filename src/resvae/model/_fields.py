"""Labels, memberships, batches and covariates as fields of scvi-tools' registry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import rich.table
from anndata import AnnData
from rich.text import Text
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data.fields import BaseAnnDataField

from resvae._data.design import Design
from resvae._data.factors import Factor, Role, convert_labels_to_text, encode_one_hot, encode_soft_factor
from resvae._data.modalities import get_obs_column, get_obsm_table
from resvae._messages import format_names

LABELS_KEY, MEMBERSHIPS_KEY = REGISTRY_KEYS.LABELS_KEY, "memberships"
BATCH_KEY, COVARIATES_KEY = REGISTRY_KEYS.BATCH_KEY, REGISTRY_KEYS.CONT_COVS_KEY
ROLES: dict[str, Role] = {
    LABELS_KEY: "compared",
    MEMBERSHIPS_KEY: "compared",
    BATCH_KEY: "batch",
    COVARIATES_KEY: "covariate",
}
"""By field, in the order of a model's latent dimensions."""
CODED = (LABELS_KEY, BATCH_KEY)
"""The fields that hold a column of codes for each factor. The others hold a column for each label."""


class FactorField(BaseAnnDataField):
    """The factors of one kind, in one `obsm` array. Unlike scvi-tools' fields, it lets values and columns be missing.

    `state` has each factor's `"labels"`, and each covariate's mean and standard deviation in `"scaling"`.
    Labels that it does not list are refused, unless `"partial"` says that the list was never complete.
    """

    attr_name = "obsm"

    def __init__(self, registry_key: str, state: Mapping[str, Any]) -> None:
        self._registry_key, self.state = registry_key, dict(state)

    @property
    def registry_key(self) -> str:
        """The key in a minibatch."""
        return self._registry_key

    @property
    def attr_key(self) -> str:
        """The key in `obsm`."""
        return f"_resvae_{self.registry_key}"

    @property
    def is_empty(self) -> bool:
        """Whether the model has no such factor."""
        return not self.state.get("labels")

    def validate_field(self, adata: AnnData) -> None:
        """Accept any object, since the encoder needs no annotation."""

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        """Write the array: -1 for a missing label, 0 for missing memberships, and NaN for a missing covariate."""
        columns = [self._encode_factor(adata, name, pd.Index(labels)) for name, labels in self.state["labels"].items()]
        adata.obsm[self.attr_key] = np.column_stack(columns)
        return self.state

    def transfer_field(self, state_registry: dict[str, Any], adata_target: AnnData, **kwargs: Any) -> dict[str, Any]:
        """Encode other cells in the same way."""
        return self.register_field(adata_target)

    def get_summary_stats(self, state_registry: dict[str, Any]) -> dict[str, int]:
        """Count the labels."""
        return {f"n_{self.registry_key}": sum(map(len, state_registry.get("labels", {}).values()))}

    def view_state_registry(self, state_registry: dict[str, Any]) -> rich.table.Table | None:
        """Tabulate the labels and their codes."""
        table = rich.table.Table("Source", "Label", "Encoding", title=f"{self.registry_key} State Registry")
        for name, labels in state_registry.get("labels", {}).items():
            for code, label in enumerate(labels):
                table.add_row(Text("" if code else name), Text(label), str(code))
        return table if table.row_count else None

    def _encode_factor(self, adata: AnnData, name: str, labels: pd.Index) -> np.ndarray:
        if self.registry_key == MEMBERSHIPS_KEY:
            if name not in adata.obsm:
                return np.zeros((adata.n_obs, len(labels)), np.float32)
            given = encode_soft_factor(name, get_obsm_table(adata, None, name))
            return (
                given.memberships @ encode_one_hot(self._get_label_indices(name, given.labels, labels), len(labels))
            ).toarray()
        column = get_obs_column(adata, None, name) if name in adata.obs.columns else pd.Series(np.nan, adata.obs_names)
        if self.registry_key == COVARIATES_KEY:
            mean, deviation = self.state["scaling"][name]
            values = (column.to_numpy(float, na_value=np.nan) - mean) / deviation
            return np.where(np.isfinite(values), values, np.nan).astype(np.float32)
        text = convert_labels_to_text(column)
        return np.append(self._get_label_indices(name, text.categories, labels), -1)[text.codes]

    def _get_label_indices(self, name: str, given: pd.Index, labels: pd.Index) -> np.ndarray:
        indices = labels.get_indexer(given)
        if (indices < 0).any() and not self.state.get("partial"):
            raise ValueError(
                f"The model does not know these labels of {name!r}: {format_names(given[indices < 0])}. "
                f"Rename them, or remove them or all of {name!r} to encode the cells without a label."
            )
        return indices


def build_field_states(adata: AnnData, design: Design) -> dict[str, dict[str, Any]]:
    """Sort a design's factors into the fields."""
    states: dict[str, dict[str, Any]] = {key: {"labels": {}, "scaling": {}} for key in ROLES}
    for factor in design.factors:
        key = MEMBERSHIPS_KEY if factor.soft else next(key for key, role in ROLES.items() if role == factor.role)
        states[key]["labels"][factor.name] = factor.labels.tolist()
        if key == COVARIATES_KEY:
            values = np.ma.masked_invalid(get_obs_column(adata, None, factor.name).to_numpy(float, na_value=np.nan))
            states[key]["scaling"][factor.name] = float(values.mean()), float(values.std()) or 1.0
    return states


def get_registered_states(registry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return what :func:`build_field_states` gave to a registry."""
    return {key: registry["field_registries"][key]["state_registry"] for key in ROLES}


def get_registered_design(manager: AnnDataManager) -> Design:
    """Return the design that the fields hold, with all cells."""
    factors = []
    for key, state in get_registered_states(manager.registry).items():
        for column, (name, labels) in enumerate(state.get("labels", {}).items()):
            values = np.asarray(manager.get_from_registry(key))
            if key == MEMBERSHIPS_KEY:
                memberships = sparse.csr_array(values)
            elif key in CODED:
                memberships = encode_one_hot(values[:, column], len(labels))
            else:
                known = ~np.isnan(values[:, column])
                memberships = encode_one_hot(np.where(known, 0, -1), 1)
                memberships.data[:] = values[known, column]
            factors.append(Factor(name, pd.Index(labels), memberships, ROLES[key], soft=key == MEMBERSHIPS_KEY))
    return Design(tuple(factors), np.ones(manager.adata.n_obs, bool))
