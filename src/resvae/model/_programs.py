"""The module that learns what labels leave unexplained, and its training."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from resvae._data.factors import encode_one_hot
from resvae._data.members import Member
from resvae._data.training_dataset import TrainingDataset
from resvae._inference.programs.sample import ProgramSample

from ._minibatches import DeviceDataset, to_device
from ._module import COUNTS_KEY, INPUTS_KEY, LIBRARY_KEY, ResVAEModule
from ._training import build_module, fit_module
from ._training_plan import ResVAETrainingPlan

_MEAN_SMOOTHING = 0.01  # of a feature's mean over all cells; it keeps the logs of the rows' means finite
_MIN_DEPTH, _MIN_FOLD = 0.01, 0.001  # they keep empty cells and switched-off features finite
_MIN_SENSITIVITY = 0.15  # it bounds the fold change of a feature that a label hardly expresses
_NEGATIVE_PENALTY_RATIO = 2
_PENALTY_SCALE = 1.8  # in standard errors of a loading; larger loadings are hardly shrunk
_USAGE_THRESHOLD = 2.5  # in standard errors of the usage; it sets the rate of each dimension's Laplace prior


class ProgramModule(ResVAEModule):
    r"""A restricted VAE whose free dimensions have sparse usage and sparse, mostly positive loadings.

    The label dimensions decode to the fixed means :math:`m` of the design rows. A cell of depth :math:`d` has

    .. math::

        u \sim \mathrm{Laplace}, \quad
        x \sim \mathrm{NB}\big(d\, m\, (1 + \mathrm{elu}(g \odot uV / \sqrt d)), \theta\big),

    where the gain :math:`g` converts the loadings :math:`V` from Pearson residuals to relative changes. The encoder is
    tied to the decoder, since a free one has more weights than a member has cells. Its mean approximates the posterior
    mode: for the residuals :math:`r` it is :math:`(VV^T + I)^{-1} V r`, soft-thresholded by the prior. So cells without
    a program add no noise to its loadings. As in variational EM, gradients pass only through the decoder.
    """

    gains: Tensor
    usage_sizes: Tensor
    """Members by dimensions: the root mean square of the usage in the last minibatch."""
    loading_error: float
    """The standard error of a loading, which scales the penalty."""

    def inference(
        self,
        counts: Tensor,
        library_sizes: Tensor,
        label_index: Tensor,
        label_weight: Tensor,
        inputs: Tensor | None = None,
    ) -> dict[str, Any]:
        """Encode the residuals in `inputs` to the free dimensions."""
        assert inputs is not None
        loadings = self.free_decoder.weight.detach()
        precision = loadings @ loadings.mT + torch.eye(self.residual_dim_count, device=inputs.device)
        diagonal = precision.diagonal(dim1=1, dim2=2)[:, None]
        rate = _USAGE_THRESHOLD * (diagonal - 1).clamp_min(1e-6).sqrt()
        mean = inputs @ loadings.mT @ torch.linalg.inv_ex(precision).inverse
        mean = mean - mean.clamp(-rate / diagonal, rate / diagonal)
        variance = (diagonal + rate.square() / 2).reciprocal()
        z = mean + variance.sqrt() * self._draw_noise(torch.randn, mean) if self.training else mean
        self.usage_sizes = mean.square().mean(1).sqrt()
        outputs = {"z": z, "dims": label_index, "mean": mean, "log_var": variance.log(), "rate": rate}
        return outputs | {COUNTS_KEY: counts, LIBRARY_KEY: library_sizes}

    def _get_generative_input(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return super()._get_generative_input(tensors, inference_outputs) | {"depths": tensors[LIBRARY_KEY]}

    def generative(self, z: Tensor, dims: Tensor, depths: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        """Decode to the log mean counts at depth 1."""
        scales = depths.clamp_min(_MIN_DEPTH).rsqrt()
        gains = F.embedding(dims[..., 0], self.gains).mul_(
            scales if scales.shape[-1] == 1 else scales @ self.libraries.T
        )
        label_logits = F.embedding(dims[..., 0], self.decoder[0].weight[0])
        folds = F.elu_((z @ self.free_decoder.weight).mul_(gains)) + (1 + _MIN_FOLD)
        return {"logits": folds.log().add_(label_logits), "label_logits": label_logits}

    def compute_kl_divergence(self, inference_outputs: dict[str, Tensor]) -> Tensor:
        """Return each cell's divergence from the Laplace prior, in closed form."""
        mean, log_var, rate = (inference_outputs[name] for name in ("mean", "log_var", "rate"))
        deviation = (0.5 * log_var).exp()
        ratio = mean / (2**0.5 * deviation)
        expected_size = deviation * (2 / np.pi) ** 0.5 * (-ratio.square()).exp() + mean * ratio.erf()
        return (rate * expected_size - rate.log() - 0.5 * (log_var + math.log(math.pi * math.e / 2))).sum(-1)

    def get_damped_parameters(self) -> list[torch.nn.Parameter]:
        """Return none, since the loadings are already in units of each feature's noise."""
        return []

    def compute_penalty(self) -> Tensor:
        """Return each member's log penalty on its loadings, in which negative ones weigh more.

        It scales with the usage, as the noise of a loading's gradient does. A fixed one would erase rare programs.
        """
        scale = _PENALTY_SCALE * self.loading_error
        sizes = F.leaky_relu(self.free_decoder.weight, -_NEGATIVE_PENALTY_RATIO)
        return self.config.l1_penalty * scale * ((sizes / scale).log1p().sum(-1) * self.usage_sizes).sum(-1)


class ProgramDataset(DeviceDataset):
    """A sample's trained features. Its labels are the design rows, and its library sizes are the depths."""

    def __init__(self, sample: ProgramSample, device: str) -> None:
        rows, libraries = sample.paired.design_row[sample.cells], sample.libraries
        library_of_feature = np.repeat(np.arange(len(libraries)), [len(library.trained) for library in libraries])
        dataset = TrainingDataset(
            counts=np.hstack([library.residuals.counts[:, library.trained].toarray() for library in libraries]),
            library_sizes=np.column_stack([library.residuals.depths for library in libraries])[
                :, : library_of_feature[-1] + 1
            ],
            library_of_feature=library_of_feature,
            input_features=np.arange(len(library_of_feature)),
            memberships=encode_one_hot(rows, sample.row_count),
            label_count=sample.row_count,
            design_row=rows,
            precision_weights=np.ones(len(rows)),
            sample_weights=np.ones(len(rows)),
            median_detected_counts=np.ones(len(library_of_feature)),
        )
        super().__init__(dataset, torch.device(device))
        self.tensors[INPUTS_KEY] = to_device(sample.residuals, self.device)
        models = [library.residuals.model.subset_features(library.trained) for library in libraries]
        means = np.hstack([model.means for model in models]) + _MEAN_SMOOTHING * dataset.counts.mean(axis=0)
        self.log_means = np.log(means)
        self.gains = 1 / np.hypot(means / np.hstack([model.deviations for model in models]), _MIN_SENSITIVITY)
        self.inverse_dispersion = np.concatenate([model.inverse_dispersion for model in models])

    def cache_inputs(self, module: ResVAEModule) -> None:
        """Keep the residuals as the encoder's input."""


def train_programs(
    data: ProgramDataset, members: Sequence[Member], is_training: np.ndarray, starts: np.ndarray, loading_error: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Train members side by side from their `starts`. Return their loadings, in the same shape, and their histories."""
    module: Any = build_module(data.dataset, members, ProgramModule)
    module.register_buffer("gains", torch.tensor(data.gains))
    module.loading_error = loading_error
    module.requires_grad_(False)
    module.inverse_dispersion.copy_(torch.tensor(data.inverse_dispersion))
    module.decoder[0].weight.copy_(torch.tensor(data.log_means))
    loadings = module.free_decoder.weight.copy_(torch.tensor(starts)).requires_grad_()
    plan = ResVAETrainingPlan(module, unmasked_weight=0, log_metrics=False)
    fit_module(plan, data, members, is_training, None, max_epochs=module.config.max_epochs)
    return loadings.detach().cpu().numpy(), [np.array(history) for history in plan.histories]
