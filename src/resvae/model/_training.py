"""Building members, running a quiet Lightning trainer over them, and reading what they learnt."""

from __future__ import annotations

import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from scipy import sparse
from torch import Tensor

from resvae._data.members import Member, MemberResult
from resvae._data.training_dataset import TrainingDataset
from resvae._inference.fit import compute_pseudocount
from resvae._inference.latent_weights import compute_latent_weights

from ._initialization import initialize_module
from ._minibatches import DeviceDataset, EvaluationBatches, TrainingBatches, pad_memberships, to_device
from ._module import ResVAEModule
from ._training_plan import ResVAETrainingPlan

# Minibatches balance the labels, so with few features a sound member's loss over all cells can rise by a quarter.
_MAX_LOSS_RATIO = 1.5
_PROBE_CELL_COUNT = 128


class LatentSummary(NamedTuple):
    """What the encoder reads from some cells."""

    cell_weights: np.ndarray
    """Members by cells, from near 0 for a cell without its labels' features to 1. Other cells have 1."""
    typical_values: Tensor
    """Members by masked dimensions: the weighted mean over the cells that have the label."""


def build_module(
    dataset: TrainingDataset, members: Sequence[Member], module_class: type[ResVAEModule] = ResVAEModule
) -> ResVAEModule:
    """Return the members in one module, with random weights."""
    return module_class(
        dataset.n_features,
        dataset.n_labels,
        [member.config for member in members],
        seeds=[member.seed for member in members],
        input_features=dataset.input_features,
        library_of_feature=dataset.library_of_feature,
        typical_detected=dataset.median_detected_counts[0],
    )


def compute_pseudocounts(dataset: TrainingDataset, members: Sequence[Member]) -> np.ndarray:
    """Return members by features."""
    return np.array([compute_pseudocount(member.config, dataset.median_detected_counts) for member in members], "f4")


def train_members(
    dataset: TrainingDataset,
    members: Sequence[Member],
    is_training: np.ndarray,
    prediction_design: sparse.csr_array,
    device: str,
) -> list[MemberResult]:
    """Train members side by side on their rows of `is_training`, and decode the rows of `prediction_design`."""
    config, pseudocounts = members[0].config, compute_pseudocounts(dataset, members)
    module, data = build_module(dataset, members), DeviceDataset(dataset, torch.device(device))
    initialize_module(module, dataset, is_training, pseudocounts)
    plan = ResVAETrainingPlan(module, log_metrics=False)
    is_validation = ~is_training if config.schedule == "plateau" else None
    diverged = fit_module(plan, data, members, is_training, is_validation, max_epochs=config.max_epochs)
    latent = summarize_latent(module, data, is_training)
    # The profiles of a count regression are refitted on the cell weights, for all features at once.
    profiles = np.empty((len(members), 0, 0), np.float32)
    if not config.is_log_linear_count_model:
        index, weight = (part.expand(len(members), -1, -1) for part in pad_memberships(prediction_design, data.device))
        profiles = module.decode_labels(index, weight, latent.typical_values).cpu().numpy()
    diverged |= ~np.isfinite(profiles.sum(axis=(1, 2)) + latent.cell_weights.sum(axis=1))
    encoders = get_free_encoder_weights(module)
    return [
        MemberResult(
            member.index,
            profiles[index],
            np.array(history),
            bool(diverged[index]),
            latent.cell_weights[index],
            encoders[index],
        )
        for index, (member, history) in enumerate(zip(members, plan.histories, strict=True))
    ]


def fit_module(
    plan: ResVAETrainingPlan,
    data: DeviceDataset,
    members: Sequence[Member],
    is_training: np.ndarray,
    is_validation: np.ndarray | None,
    **trainer_options: Any,
) -> np.ndarray:
    """Train the plan's module on each member's cells, and mask the members that diverged."""
    module, config = plan.module.to(data.device), members[0].config
    data.cache_inputs(module)
    cells = np.linspace(0, data.dataset.n_cells - 1, _PROBE_CELL_COUNT).astype(int)
    probe = data.gather_cells(to_device(np.tile(cells, (len(members), 1)), data.device))
    initial_losses = _evaluate_reconstruction(module, probe)
    training = TrainingBatches(data, config, [member.seed for member in members], is_training)
    has_validation = is_validation is not None and is_validation.any(axis=1).all()
    validation = EvaluationBatches(data, is_validation) if has_validation else None  # type: ignore[arg-type]
    run_trainer(plan, training, validation, data.device, **trainer_options)
    return ~(_evaluate_reconstruction(module, probe) <= _MAX_LOSS_RATIO * initial_losses)


def run_trainer(
    plan: ResVAETrainingPlan,
    training: TrainingBatches,
    validation: EvaluationBatches | None,
    device: torch.device,
    *,
    build_trainer: Callable[..., Trainer] = Trainer,
    **trainer_options: Any,
) -> None:
    """Run Lightning over these batches."""
    module = plan.module.train()
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": [device.index or 0] if device.type == "cuda" else 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        # Inside a SLURM job Lightning would take the members for ranks of one distributed model.
        "plugins": [LightningEnvironment()],
    }
    with torch.enable_grad():
        try:
            for layer in module.get_layers():
                layer.set_gradient_buffer(enabled=True)
            build_trainer(**(options | trainer_options)).fit(plan, training, validation)
        except SIGTERMException:
            # Lightning would exit with status 0, which tells a pipeline that the run succeeded.
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as stop:
            # Lightning handles Ctrl-C by exiting the interpreter.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
        finally:
            for layer in module.get_layers():
                layer.set_gradient_buffer(enabled=False)
            module.to(device, torch.float32).eval()
    plan.release_memory()


@torch.no_grad()
def summarize_latent(module: ResVAEModule, data: DeviceDataset, is_chosen: np.ndarray) -> LatentSummary:
    """Encode each member's chosen cells. Only a count regression's latent values are on a scale that can be read."""
    config, cell_weights = module.config, np.ones(is_chosen.shape, np.float32)
    typical_values = np.full((module.n_members, module.masked_dim_count), config.latent_offset, np.float32)
    if config.is_log_linear_count_model:
        parts = []
        for batch in EvaluationBatches(data, is_chosen):
            outputs = module.inference(**module._get_inference_input(batch))
            parts.append([outputs[name][..., : outputs["dims"].shape[-1]] for name in ("dims", "mean", "mask")])
        by_member = zip(*(torch.cat(values, dim=1).cpu().numpy() for values in zip(*parts, strict=True)), strict=True)
        for member, values in enumerate(by_member):
            dims, means, mask = (part[: is_chosen[member].sum()] for part in values)
            label_mask = mask * (dims < data.dataset.label_count * config.dims_per_label)
            latent_values = (means * label_mask).sum(axis=1) / label_mask.sum(axis=1) / config.latent_offset
            weights = compute_latent_weights(
                np.nan_to_num(latent_values), dims[np.arange(len(dims)), label_mask.argmax(axis=1)]
            )
            cell_weights[member, is_chosen[member]] = weights
            by_dim = weights[:, None] * np.square(mask)
            totals, sums = (
                np.bincount(dims.ravel(), w.ravel(), module.masked_dim_count) for w in (by_dim, by_dim * means)
            )
            np.divide(sums, totals, out=typical_values[member], where=totals > 0)
    return LatentSummary(cell_weights, to_device(typical_values, data.device))


@torch.no_grad()
def get_free_encoder_weights(module: ResVAEModule) -> np.ndarray:
    """Return members by input features by residual dimensions: the weights on the profiles before scaling."""
    if not module.residual_dim_count:
        return np.empty((module.n_members, len(module.input_features), 0), np.float32)
    return (module.free_encoder.matrix[..., : module.residual_dim_count] * module.input_scale[:, None]).cpu().numpy()


@torch.no_grad()
def _evaluate_reconstruction(module: ResVAEModule, batch: dict[str, Tensor]) -> np.ndarray:
    return module.eval()(batch)[2].extra_metrics["members"][:, 1].cpu().numpy()


@contextmanager
def configure_training(n_threads: int) -> Iterator[None]:
    """Set torch's threads, and silence Lightning. Both are global, so this goes around any threads that train."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels, previous_thread_count = [logger.level for logger in loggers], torch.get_num_threads()
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    torch.set_num_threads(n_threads)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
