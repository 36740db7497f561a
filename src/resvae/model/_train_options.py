"""Sorting the arguments of `ResVAE.train` into a configuration, a training plan and a trainer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scvi.train import TrainingPlan

from resvae._config import Config
from resvae._messages import check_choice, format_names

from ._training_plan import ResVAETrainingPlan

_CONFIG_FIELDS = (
    "max_epochs",
    "batch_size",
    "steps_per_epoch",
    "learning_rate",
    "holdout",
    "schedule",
    "lr_patience",
    "stop_patience",
)
_PLAN_OPTIONS = {"optimizer", "lr", "eps", "weight_decay", "unmasked_weight"}
_SPLITTER_OPTIONS = ("shuffle_set_split", "load_sparse_tensor", "datasplitter_kwargs", "datamodule")
# Weights in half precision cannot take the small steps of late training.
_PRECISIONS = ("32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed")


def extract_training_config(config: Config, options: dict[str, Any], early_stopping: bool | None) -> Config:
    """Take the fields of the configuration out of `options`, and return the configuration to train with."""
    given = {name: options.pop(name) for name in _CONFIG_FIELDS if name in options}
    given = {name: value for name, value in given.items() if value is not None or name == "steps_per_epoch"}
    if early_stopping is not None:
        if "stop_patience" in given:
            options.setdefault("early_stopping_patience", given["stop_patience"])
        given["stop_patience"] = sys.maxsize
    return replace(config, **given)


def build_plan_options(plan_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Refuse options that the training plan does not have."""
    signatures = (inspect.signature(plan).parameters for plan in (ResVAETrainingPlan, TrainingPlan))
    known = {name for names in signatures for name in names if name.startswith(("lr_", "n_", "min_", "max_", "reduce"))}
    for name in plan_kwargs or {}:
        check_choice("option of plan_kwargs named", name, sorted(known | _PLAN_OPTIONS))
    return dict(plan_kwargs or {})


def build_trainer_options(options: Mapping[str, Any], *, validates: bool) -> dict[str, Any]:
    """Refuse what cannot apply, and return the options of scvi-tools' trainer."""
    if refused := [name for name in _SPLITTER_OPTIONS if name in options]:
        raise TypeError(
            f"{format_names(refused)} cannot apply: ResVAE splits each label's cells at random and draws its own "
            "minibatches. Use train_size and validation_size, or build the model on a subset."
        )
    if options.get("precision") is not None:
        check_choice("usable precision", str(options["precision"]), _PRECISIONS)
    if (
        options.get("early_stopping")
        and not validates
        and "validation" in options.get("early_stopping_monitor", "elbo_validation")
    ):
        raise ValueError("early_stopping monitors validation cells, and there are none. Lower train_size.")
    callbacks = options.get("callbacks") or []
    return (
        {"logger": None if options.get("learning_rate_monitor") or options.get("log_save_dir") else False}
        | dict(options)
        | {
            "callbacks": list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks],
            "check_val_every_n_epoch": options.get("check_val_every_n_epoch") or 1,
        }
    )
