"""How Lightning trains the module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from scvi.train import TrainingPlan
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from resvae._messages import check_choice

from ._module import LABEL_INDEX_KEY, LABEL_WEIGHT_KEY, ResVAEModule
from ._optimizer import LookaheadRAdam

# The plateau schedule of Ten et al. 2023.
_RATE_DIVISOR = 5
_RATE_TOLERANCE, _STOP_TOLERANCE = 1e-4, 1e-5
_UNMASKED_WEIGHT = 3.0  # tuned on swapped labels in three data sets; up to 20 gives the same
# About the gradient's noise for a feature with one count in a cell. Without it, a rare feature's weights would take
# steps as large as a common one's, and the decoded values would predict worse than the labels' means.
_DECODER_EPS = 0.3
_METRICS = {
    stage: (f"{stage}_loss", f"elbo_{stage}", f"reconstruction_loss_{stage}", f"kl_local_{stage}")
    for stage in ("train", "validation")
}


class _PlateauCounter:
    """Count, for each member, the epochs since its loss last fell by more than `tolerance`."""

    def __init__(self, member_count: int, tolerance: float, patience: int) -> None:
        self.tolerance, self.patience = tolerance, patience
        self.best_losses, self.epoch_counts = np.full(member_count, np.inf), np.zeros(member_count, int)

    def update(self, losses: np.ndarray) -> np.ndarray:
        """Mask the members whose count has reached a multiple of `patience`."""
        has_improved = losses < self.best_losses - self.tolerance
        self.best_losses = np.where(has_improved, losses, self.best_losses)
        self.epoch_counts = np.where(has_improved, 0, self.epoch_counts + 1)
        return ~has_improved & (self.epoch_counts % self.patience == 0)


class ResVAETrainingPlan(TrainingPlan):
    """Train a :class:`ResVAEModule` with RAdam and Lookahead, on the schedule of its configuration.

    Each member has its own rate and stopping epoch. Losses are summed on the device and read once an epoch, since
    scvi-tools' logging in each step would take as long as the step. The options are the `plan_kwargs` of
    :meth:`ResVAE.train`.

    Parameters
    ----------
    module
        The module to train.
    optimizer
        `"Adam"` or `"AdamW"`, in place of RAdam with Lookahead.
    lr, eps
        In place of the configuration's `learning_rate` and `eps`.
    weight_decay
        Of the optimizer.
    n_epochs_kl_warmup
        As in scvi-tools, but there is no warm-up by default.
    unmasked_weight
        Of :meth:`ResVAEModule.compute_unmasked_loss`, which trains the dimensions that are off and is not logged.
        `None` is 3 for a log-linear decoder, and otherwise 0.
    log_metrics
        Log each epoch's losses under scvi-tools' names, for callbacks and loggers.
    options
        Further options of :class:`scvi.train.TrainingPlan`. `reduce_lr_on_plateau` replaces the configuration's
        schedule.
    """

    module: ResVAEModule

    def __init__(
        self,
        module: ResVAEModule,
        *,
        optimizer: Literal["RAdam", "Adam", "AdamW"] = "RAdam",
        lr: float | None = None,
        eps: float | None = None,
        weight_decay: float = 0.0,
        n_epochs_kl_warmup: int | None = None,
        unmasked_weight: float | None = None,
        log_metrics: bool = True,
        **options: Any,
    ) -> None:
        check_choice("optimizer", optimizer, ("RAdam", "Adam", "AdamW"))
        if unmasked_weight is None:
            unmasked_weight = _UNMASKED_WEIGHT * module.config.weights_are_log_folds
        if unmasked_weight < 0:
            raise ValueError(f"unmasked_weight must be at least 0, not {unmasked_weight!r}.")
        overrides: dict[str, Any] = {"learning_rate": lr, "eps": eps}
        config = replace(module.config, **{name: value for name, value in overrides.items() if value is not None})
        settings = {"lr": config.initial_rate, "eps": config.eps, "weight_decay": weight_decay}
        lookahead: dict[str, Any] = {"lookahead_steps": config.lookahead_steps, "lookahead_rate": config.lookahead_rate}
        # Steps that are not normalised would diverge on a likelihood that is summed over features.
        lookahead["starts_with_momentum"] = config.loss != "nb"
        build: Any = partial(LookaheadRAdam, **lookahead) if optimizer == "RAdam" else getattr(torch.optim, optimizer)
        damped = {id(weight) for weight in module.get_damped_parameters()}

        def create_optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
            groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "eps": max(config.eps, _DECODER_EPS)}]
            for weight in parameters:
                groups[id(weight) in damped]["params"].append(weight)
            groups = [group for group in groups if group["params"]]
            return build(groups, betas=(config.momentum, config.second_moment), **settings)

        super().__init__(
            module,
            optimizer="Custom",
            optimizer_creator=create_optimizer,
            n_epochs_kl_warmup=n_epochs_kl_warmup,
            **settings,
            **options,
        )
        check_choice("lr_scheduler_metric", self.lr_scheduler_metric, [*_METRICS["train"], *_METRICS["validation"]])
        self.unmasked_weight, self.log_metrics = unmasked_weight, log_metrics or self.reduce_lr_on_plateau
        self.schedule = None if self.reduce_lr_on_plateau else config.schedule
        self.metrics_by_epoch: dict[str, dict[int, float]] = defaultdict(dict)
        self.histories: list[list[np.ndarray]] = [[] for _ in range(module.n_members)]
        """For each member and epoch: the loss, reconstruction term, KL term and validation loss."""
        self._losses: dict[str, list[tuple[Tensor, int]]] = {stage: [] for stage in _METRICS}
        self._validation_losses: np.ndarray | None = None
        self._rate_factors = np.ones(module.n_members)
        self._rate_plateau = _PlateauCounter(module.n_members, _RATE_TOLERANCE, config.lr_patience)
        self._stop_plateau = _PlateauCounter(module.n_members, _STOP_TOLERANCE, config.stop_patience)

    def configure_optimizers(self) -> dict[str, Any]:
        """Add the linear schedule to scvi-tools' optimizer."""
        configuration = super().configure_optimizers()
        if self.schedule == "linear":
            step_count = self.trainer.estimated_stepping_batches
            scheduler = LambdaLR(configuration["optimizer"], lambda step: 1 - step / step_count)
            configuration["lr_scheduler"] = {"scheduler": scheduler, "interval": "step"}
        return configuration

    def on_train_start(self) -> None:
        """Refuse to monitor a metric that is never computed."""
        monitors_validation = self.reduce_lr_on_plateau and self.lr_scheduler_metric in _METRICS["validation"]
        if monitors_validation and not self.trainer.enable_validation:
            raise ValueError("reduce_lr_on_plateau monitors validation cells, and there are none. Lower train_size.")

    def on_train_epoch_start(self) -> None:
        """Take the KL weight, which is a tensor that the host sends to the device."""
        self.loss_kwargs["kl_weight"] = self.kl_weight

    def _compute_loss(self, batch: dict[str, Tensor], stage: str) -> Tensor:
        if self.n_steps_kl_warmup:
            self.loss_kwargs["kl_weight"] = self.kl_weight
        batch = self.module.stack_minibatch(batch)
        latent, _, output = self.module(batch, loss_kwargs=self.loss_kwargs)
        self._losses[stage].append((output.extra_metrics["members"], output.n_obs_minibatch))
        if self.unmasked_weight and stage == "train":
            unmasked_loss = self.module.compute_unmasked_loss(latent, batch[LABEL_INDEX_KEY], batch[LABEL_WEIGHT_KEY])
            return output.loss + self.unmasked_weight * unmasked_loss
        return output.loss

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        """Return the loss of a minibatch."""
        return self._compute_loss(batch, "train")

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        """Record the loss of held-out cells."""
        self._compute_loss(batch, "validation")

    def _summarize_epoch(self, stage: str) -> np.ndarray:
        """Return members by the stage's mean loss, reconstruction and KL term, and log their means."""
        batches, self._losses[stage] = self._losses[stage], []
        means: Any = sum(losses * size for losses, size in batches) / sum(size for _, size in batches)
        if self.log_metrics and not self.trainer.sanity_checking:
            reconstruction, kl = means[:, 1] * self.module.alpha[:, 0], means[:, 2] * self.module.beta[:, 0]
            values = torch.stack([means[:, 0], reconstruction + kl, reconstruction, kl]).mean(dim=1).tolist()
            metrics = dict(zip(_METRICS[stage], values, strict=True))
            if stage == "train":
                metrics["kl_weight"] = float(self.loss_kwargs["kl_weight"])
            for name, value in metrics.items():
                self.log(name, value, prog_bar=name == "train_loss")
                self.metrics_by_epoch[name][self.current_epoch] = value
        return means.float().cpu().numpy()

    def on_validation_epoch_end(self) -> None:
        """Record the validation."""
        self._validation_losses = self._summarize_epoch("validation")[:, 0]

    def on_train_epoch_end(self) -> None:
        """Record the epoch, and follow the plateau schedule."""
        training, validation, self._validation_losses = self._summarize_epoch("train"), self._validation_losses, None
        for member in np.flatnonzero(self._rate_factors):
            self.histories[member].append(
                np.append(training[member], np.nan if validation is None else validation[member])
            )
        factors = self._rate_factors * np.isfinite(training).all(axis=1)
        monitored = validation if self.trainer.enable_validation else training[:, 0]
        if self.schedule == "plateau" and monitored is not None:
            factors[self._rate_plateau.update(monitored)] /= _RATE_DIVISOR
            factors[self._stop_plateau.update(monitored)] = 0
        if not factors.any():
            self.trainer.should_stop = True
        elif not np.array_equal(factors, self._rate_factors):
            # The optimizer's own rate is that of the fastest member, so that any optimizer can train a single one.
            optimizer: Any = self.trainer.optimizers[0]
            for group in optimizer.param_groups:
                group["lr"] *= factors.max() / self._rate_factors.max()
            optimizer.member_factors = (factors / factors.max()).tolist()
        self._rate_factors = factors

    def release_memory(self) -> None:
        """Drop the optimizer's state and the module now. The trainer's reference cycles would keep them."""
        self.module.zero_grad()
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
            optimizer.param_groups.clear()
        del self.module
