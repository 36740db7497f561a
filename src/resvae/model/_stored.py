"""What a model remembers of its data, and reading what earlier releases saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from resvae._storage.migration import migrate_config

from ._fields import BATCH_KEY, COVARIATES_KEY, LABELS_KEY, MEMBERSHIPS_KEY, FactorField

FORMAT_VERSION = 3


@dataclass(frozen=True)
class DataSummary:
    """Plain values and arrays only: a pickled table would tie the file to one version of pandas."""

    labels: dict[str, list[str]]
    """By factor, in the order of the latent dimensions."""
    label_sizes: list[list[float]]
    """The cells in each label of the compared factors, which come first."""
    typical_memberships: np.ndarray
    """The mean over the cells, for all labels."""
    detected: np.ndarray
    median_detected_count: float
    input_features: np.ndarray
    """The indices, among the detected features, of those that the encoder reads."""
    library_of_feature: np.ndarray


def migrate_model(attributes: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a saved model's attributes and weights in the present format."""
    version = attributes["init_params_"]["non_kwargs"]["saved"]["format_version"]
    if version > FORMAT_VERSION:
        raise ValueError(f"This model has format {version}. Upgrade resvae to load it.")
    if version == 1:
        attributes = _migrate_format_1(attributes)
    return _migrate_format_2(attributes, weights) if version <= 2 else (attributes, weights)


def _migrate_format_2(
    attributes: dict[str, Any], weights: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    saved = attributes["init_params_"]["non_kwargs"]["saved"]
    old_config, summary, weights = saved["config"], dict(saved["summary"]), dict(weights)
    config, feature_count = migrate_config(old_config), int(summary["detected"].sum())
    summary["median_detected_count"] = summary.pop("typical_detected")
    summary |= {"input_features": np.arange(feature_count), "library_of_feature": np.zeros(feature_count, int)}
    # A model of pseudobulks read untransformed proportions. If its loss was quadratic, it read and predicted their
    # logs, less the mean log.
    if old_config["pools_per_label"] is not None:
        config["transform"] = "identity"
    center, gain = torch.zeros(feature_count), summary["median_detected_count"] ** 0.5
    if config["estimator"] == "linear":
        config |= {"estimator": "vae", "transform": "log", "loss": "multinomial"}
        center, gain = weights.pop("log_mean").flatten(), feature_count**-0.5
        weights["decoder.0.bias"] = weights["decoder.0.bias"] + center
    del weights["floor_share"]
    weights["input_center"], weights["inverse_dispersion"] = center, torch.ones(feature_count)
    weights["input_scale"] = torch.full((feature_count,), gain if config["scale_input"] else 1.0)

    # Format 2 stored the layers with few outputs transposed, and format 3 stores the encoder's last layer so.
    dim_count = len(summary["typical_memberships"]) * config["dims_per_label"] + config["free_dims"]
    encoder = [feature_count, *config["encoder_widths"], 2 * dim_count]
    for part, widths in {"encoder": encoder, "decoder": [dim_count, *config["decoder_widths"], feature_count]}.items():
        for index, (n_in, n_out) in enumerate(pairwise(widths)):
            if (n_out < min(n_in, 64)) != (part == "encoder" and index == len(widths) - 2):
                weights[f"{part}.{index}.weight"] = weights[f"{part}.{index}.weight"].mT
    saved |= {"format_version": FORMAT_VERSION, "config": config, "summary": summary}
    return attributes, weights


def _migrate_format_1(attributes: Mapping[str, Any]) -> dict[str, Any]:
    arguments, registry = attributes["init_params_"]["non_kwargs"], attributes["registry_"]
    saved, setup = arguments["saved"], registry["setup_args"]
    labels, sizes = saved["labels"], saved["label_sizes"]
    # Its pseudobulks were made of transformed cells, so its weights are those of a model of single cells.
    config = saved["config"] | {"pools_per_label": None}
    typical = [np.divide(counts, sum(sizes[0])) for counts in sizes]
    typical += [np.full(len(batches), 1 / len(batches)) for batches in list(labels.values())[len(sizes) :]]
    summary = {name: saved[name] for name in ("labels", "label_sizes", "detected", "typical_detected")}
    summary["typical_memberships"] = np.concatenate(typical)

    field_of = {setup["memberships_key"]: MEMBERSHIPS_KEY, setup["batch_key"]: BATCH_KEY}
    fields = dict(registry["field_registries"])
    for key in (LABELS_KEY, MEMBERSHIPS_KEY, BATCH_KEY, COVARIATES_KEY):
        # It did not record the labels that were too small to train.
        state = {"labels": {name: labels[name] for name in labels if field_of.get(name, LABELS_KEY) == key}}
        field = FactorField(key, state | {"partial": True})
        fields[key] = {
            "data_registry": field.get_data_registry(),
            "state_registry": field.state,
            "summary_stats": field.get_summary_stats(state),
        }

    history = dict(attributes["history_"] or {})
    if history:
        history["reconstruction_loss_train"] = history["reconstruction_loss_train"] * config["alpha"]
        history["kl_local_train"] = history["kl_local_train"] * config["beta"]
        history["elbo_train"] = history["reconstruction_loss_train"] + history["kl_local_train"]
    saved = {"format_version": 2, "config": config, "summary": summary}
    return dict(attributes) | {
        "init_params_": {"kwargs": {}, "non_kwargs": {"rng": arguments["rng"], "saved": saved}},
        "registry_": registry | {"field_registries": fields},
        "history_": history,
    }
