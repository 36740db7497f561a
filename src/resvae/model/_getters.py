"""Reading a trained model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.model.base import BaseModelClass
from torch import Tensor
from torch.nn import functional as F

from resvae._data.matrix import Matrix, choose_matrix
from resvae._data.modalities import Names, as_list
from resvae._messages import build_unknown_name_error

from ._cells import collate_counts, convert_roots_to_rates
from ._label_weights import contrast_labels
from ._module import COUNTS_KEY, LABEL_INDEX_KEY, LABEL_WEIGHT_KEY, ResVAEModule
from ._stored import DataSummary

type Cells = Sequence[int] | np.ndarray | None


class Getters(BaseModelClass):
    """The methods of :class:`ResVAE` that read cells or weights."""

    module: ResVAEModule
    typical_latent_: np.ndarray
    _summary: DataSummary
    _adata: AnnData | None

    @property
    def _features(self) -> pd.Index:
        return pd.Index(self.get_state_registry(REGISTRY_KEYS.X_KEY)["column_names"])

    def _open_matrix(self, adata: AnnData) -> Matrix:
        return choose_matrix(adata, layer=self.registry_["setup_args"]["layer"], use_raw=False)

    def _validate_anndata(self, adata: AnnData | None = None, copy_if_view: bool = True) -> AnnData:
        if adata is None and self.adata is None:
            raise ValueError("This model was loaded without cells. Pass adata= here or to load.")
        if not np.array_equal((self.adata if adata is None else adata).var_names, self._features):
            raise ValueError("These cells need the model's features, in the same order.")
        if self.adata is None and adata is not None:
            adata = adata.copy() if adata.is_view else adata
            self.setup_anndata(adata, source_registry=self.registry_, **self.registry_["setup_args"])
            self._adata, self._adata_manager = adata, self._get_most_recent_anndata_manager(adata, required=True)
            self._register_manager_for_instance(self._adata_manager)
        return super()._validate_anndata(adata, copy_if_view)

    def _make_data_loader(self, adata: AnnData, *args: Any, **kwargs: Any) -> Any:
        """Return scvi-tools' loader, with counts in `"X"` even if the matrix is normalised."""
        matrix = self._open_matrix(adata)
        collate = partial(collate_counts, matrix.scale)
        return super()._make_data_loader(adata, *args, **({"collate_fn": collate} | kwargs))

    @torch.no_grad()
    def _map_minibatches(
        self, compute: Callable[[dict[str, Tensor]], Any], adata: AnnData | None, indices: Cells, batch_size: int | None
    ) -> tuple[np.ndarray, pd.Index]:
        """Join what `compute` gives for the module's inputs from each minibatch, and return the cells' names too."""
        self._check_if_trained(warn=False)
        adata = self._validate_anndata(adata)
        cells = np.arange(adata.n_obs)[slice(None) if indices is None else list(indices)]
        if not len(cells):
            raise ValueError("indices chooses no cells.")
        # For a file on disk, the loader sorts each minibatch.
        ascending, order = np.unique(cells, return_inverse=True)
        self.module.eval()
        loader = self._make_data_loader(adata, indices=ascending, batch_size=batch_size)
        parts = map(compute, map(self.module._get_inference_input, loader))
        values = np.concatenate([torch.as_tensor(part).cpu().numpy() for part in parts])
        return values if np.array_equal(cells, ascending) else values[order], adata.obs_names[cells]

    @torch.no_grad()
    def _decode_labels(self) -> list[Tensor]:
        """Return, for each compared factor, its labels' decoded profiles at the other factors' typical memberships."""
        module, profiles, start = self.module, [], 0
        latent = torch.tensor(self.typical_latent_[None], device=module.device)
        for sizes in self._summary.label_sizes:
            memberships = latent.new_tensor(self._summary.typical_memberships).repeat(1, len(sizes), 1)
            memberships[0, :, start : (start := start + len(sizes))] = torch.eye(len(sizes))
            index = torch.arange(module.n_labels, device=module.device).expand_as(memberships)
            profiles.append(module.decode_labels(index, memberships, latent)[0])
        return profiles

    def _build_label_inference(self, *, replaces_labels: bool) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
        """Return a function that gives cells without a label each label's posterior probability under the decoder."""
        if self.module.config.decoder_widths:
            return lambda inputs: inputs
        log_profiles = [profiles.log_softmax(-1) for profiles in self._decode_labels()]

        def infer_labels(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            memberships, start = inputs[LABEL_WEIGHT_KEY].clone(), 0
            for profiles in log_profiles:
                given = memberships[:, start : (start := start + len(profiles))]
                posterior = (inputs[COUNTS_KEY] @ profiles.T).softmax(-1)
                given.copy_(posterior if replaces_labels else given.where(given.any(1, keepdim=True), posterior))
            return inputs | {LABEL_WEIGHT_KEY: memberships}

        return infer_labels

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        masked: bool = False,
        give_mean: bool = True,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """Return what the encoder reads from each cell, which needs no label.

        The dimensions are those of the labels in order, then of the batches and covariates, then the free ones.

        Parameters
        ----------
        adata, indices
            Other cells with the model's features, and the positions of those to take. By default, all the model's.
        masked
            Return it as the decoder sees it: zero in the dimensions of the labels that the cell lacks.
            That separates any labels, even random ones.
        give_mean
            `False` draws from the posterior.
        batch_size
            The number of cells to compute at once.
        """
        infer_labels = self._build_label_inference(replaces_labels=True)

        def encode(inputs: dict[str, Tensor]) -> Tensor:
            # The free dimensions are relative to a label, for which the likeliest stands in.
            outputs = self.module.inference(**(infer_labels(inputs) if self.module.residual_dim_count else inputs))
            latent = outputs["mean"] if give_mean else outputs["qz"].sample()
            mask = self.module.get_active_dims(inputs[LABEL_INDEX_KEY], inputs[LABEL_WEIGHT_KEY])[1]
            return latent * F.pad(mask, (0, self.module.residual_dim_count), value=1.0) if masked else latent

        return self._map_minibatches(encode, adata, indices, batch_size)[0]

    def get_elbo(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> float | np.ndarray:
        """Return the bound that training raises: minus `alpha` times the reconstruction error and `beta` times the KL.

        It is taken at the posterior mean, for each cell or as their mean, and compares models of one configuration.
        """
        bound = -self._compute_loss_terms(adata, indices, batch_size).sum(axis=1)
        return float(bound.mean()) if return_mean else bound

    def get_reconstruction_error(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> dict[str, float | np.ndarray]:
        """Return `{"reconstruction_loss": ...}`, for each cell or as their mean. Lower is better."""
        errors = self._compute_loss_terms(adata, indices, batch_size)[:, 0]
        return {"reconstruction_loss": float(errors.mean()) if return_mean else errors}

    def _compute_loss_terms(self, adata: AnnData | None, indices: Cells, batch_size: int | None) -> np.ndarray:
        infer_labels = self._build_label_inference(replaces_labels=False)

        def compute_terms(inputs: dict[str, Tensor]) -> Tensor:
            output = self.module(infer_labels(inputs))[2]
            return torch.stack([*output.reconstruction_loss.values(), *output.kl_local.values()], dim=1)

        return self._map_minibatches(compute_terms, adata, indices, batch_size)[0]

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Cells = None,
        *,
        gene_list: Names = None,
        library_size: float | Literal["latent"] = 1,
        batch_size: int | None = None,
        return_numpy: bool | None = None,
    ) -> pd.DataFrame | np.ndarray:
        """Return each cell's expected proportions of counts, denoised through its labels and free dimensions.

        A cell without a label is decoded with the labels that explain its counts best.

        Parameters
        ----------
        adata, indices, batch_size
            As in :meth:`get_latent_representation`.
        gene_list
            Only these features, in this order.
        library_size
            What a cell's values sum to over all features. `"latent"` is its total count.
        return_numpy
            Return an array and not a table.
        """
        if isinstance(library_size, str) and library_size != "latent":
            raise ValueError(f"library_size must be a number or 'latent', not {library_size!r}.")
        features = self._features
        chosen = features if gene_list is None else pd.Index(as_list(gene_list))
        if len(unknown := chosen.difference(features)):
            raise build_unknown_name_error("feature", unknown[0], features)
        columns = features.get_indexer(chosen)
        module, infer_labels = self.module, self._build_label_inference(replaces_labels=False)

        def decode(inputs: dict[str, Tensor]) -> np.ndarray:
            profiles, counts = module.sample(infer_labels(inputs)), inputs[COUNTS_KEY]
            if module.config.loss != "nb":
                profiles = (profiles - module.pseudocount[0] / (1 + module.n_features * module.pseudocount[0])).relu()
            rates = profiles.cpu().numpy()
            if module.config.loss != "nb" and module.config.transform == "sqrt":
                rates = convert_roots_to_rates(rates * counts.sqrt().sum(1, keepdim=True).clamp_min(1).cpu().numpy())
            size = counts.sum(1, keepdim=True).cpu().numpy() if library_size == "latent" else library_size
            return self._include_undetected(rates / rates.sum(axis=1, keepdims=True) * size)[:, columns]

        values, cells = self._map_minibatches(decode, adata, indices, batch_size)
        return values if return_numpy else pd.DataFrame(values, cells, chosen)

    def get_reconstruction(
        self, adata: AnnData | None = None, indices: Cells = None, *, batch_size: int | None = None
    ) -> pd.DataFrame:
        """Return each cell's decoded profile, on the scale of the training target. Rows sum to 1."""
        infer_labels = self._build_label_inference(replaces_labels=False)
        return self._tabulate_features(
            *self._map_minibatches(lambda inputs: self.module.sample(infer_labels(inputs)), adata, indices, batch_size)
        )

    def get_label_to_feature(self, *, contrast: bool = True) -> pd.DataFrame:
        """Return labels by features: each label against the others of its factor, or the product of the decoder.

        The contrast is the configuration's, by default the natural log fold change of the decoded profiles.
        """
        if contrast:
            weights = contrast_labels(self.module, self._summary, self._decode_labels())
        else:
            weights = self.module.multiply_first_layers(len(self.module.decoder))[0].cpu().numpy()
        return self._tabulate_features(weights, self._get_label_index()[: len(weights)])

    def get_label_to_neuron(self, layer: int = -1) -> pd.DataFrame:
        """Return labels by the neurons of a decoder layer. Layer 0 is the latent space, and -1 feeds the output."""
        weights = self.module.multiply_first_layers(range(len(self.module.decoder))[layer])[0]
        return pd.DataFrame(weights.cpu().numpy(), self._get_label_index(), copy=True).rename_axis(columns="neuron")

    def get_neuron_to_feature(self, layer: int = -1) -> pd.DataFrame:
        """Return the neurons of a decoder layer by features. Layers count as in :meth:`get_label_to_neuron`."""
        weights = self.module.multiply_last_layers(range(len(self.module.decoder))[layer])[0]
        return self._tabulate_features(weights.cpu().numpy(), pd.RangeIndex(len(weights), name="neuron"))

    def _get_label_index(self) -> pd.Index:
        pairs = [(factor, label) for factor, labels in self._summary.labels.items() for label in labels]
        index = pd.MultiIndex.from_tuples(pairs, names=["factor", "group"])
        return index if len(self._summary.labels) > 1 else index.droplevel("factor")

    def _include_undetected(self, values: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(values), len(self._summary.detected)), np.float32)
        wide[:, self._summary.detected] = values
        return wide

    def _tabulate_features(self, values: np.ndarray, index: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(self._include_undetected(values), index, self._features)
