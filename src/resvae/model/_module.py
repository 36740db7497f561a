"""The label-restricted VAE."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

from resvae._config import Config
from resvae._inference.fit import compute_pseudocount

from ._cells import CellReader
from ._fields import LABELS_KEY
from ._layers import StackedLinear

COUNTS_KEY, LIBRARY_KEY, INPUTS_KEY, WEIGHTS_KEY = "counts", "library_sizes", "inputs", "weights"
LABEL_INDEX_KEY, LABEL_WEIGHT_KEY = "label_index", "label_weight"
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"mish": F.mish, "relu": F.relu, "tanh": torch.tanh}
_MAX_LOG_VARIANCE = 20  # dimensions that are switched off get no gradient, so nothing else keeps theirs finite
_TINY = 1e-30


class ResVAEModule(BaseModuleClass):
    r"""A VAE in which a cell may use only the latent dimensions of its own labels (Ten et al. 2023).

    For a cell with memberships :math:`m` and library size :math:`l`, the default model is

    .. math:: z \sim N(10, 3^2), \quad x \sim \mathrm{NB}\big(l \exp(b + (z \odot m) W), \theta\big).

    Free dimensions :math:`u \sim N(0, 3^2)` add :math:`c + uV` to the exponent in a second likelihood term, in which
    the first exponent is held fixed. So they explain only what the labels cannot. With the other losses, free
    dimensions are further dimensions of :math:`z` with :math:`m = 1`, as in the paper.

    It takes scvi-tools' minibatches, with counts in `"X"` and codes in `"labels"`, and gives outputs by cell.
    In an ensemble it holds several independent members, and its inputs and outputs have a leading axis for them.

    Parameters
    ----------
    n_features, n_labels
        Labels are counted over all factors.
    config
        One for each member. They may differ in `alpha`, `beta` and `floor`.
    seeds
        One for each member, for its initial weights and its noise.
    input_features
        The indices of the features that the encoder reads. By default it reads all.
    library_of_feature
        Each feature's column of the library sizes, where modalities or feature types have their own.
    typical_detected
        The number of features detected in a typical cell, which scales the floor.
    """

    alpha: Tensor
    beta: Tensor
    pseudocount: Tensor
    input_features: Tensor
    libraries: Tensor
    input_center: Tensor
    input_scale: Tensor
    input_label_effects: Tensor
    inverse_dispersion: Tensor
    encoder: Any  # a ModuleList of StackedLinear, like the decoder
    decoder: Any

    def __init__(
        self,
        n_features: int,
        n_labels: int,
        config: Config | Sequence[Config] = Config(),  # noqa: B008
        *,
        seeds: Sequence[int] = (0,),
        input_features: np.ndarray | None = None,
        library_of_feature: np.ndarray | None = None,
        typical_detected: float | None = None,
    ) -> None:
        super().__init__()
        configs = [config] * len(seeds) if isinstance(config, Config) else list(config)
        if len(configs) != len(seeds) or len({member.shared_settings for member in configs}) != 1:
            raise ValueError("config needs one entry for each of seeds, and only alpha, beta and floor may differ.")
        self.config = config = configs[0]
        self.n_features, self.n_labels, self.n_members = n_features, n_labels, len(seeds)
        self.n_latent = n_labels * config.dims_per_label + config.free_dim_count
        self.residual_dim_count = config.free_dim_count if config.loss == "nb" else 0
        self.masked_dim_count = self.n_latent - self.residual_dim_count
        self.activation = _ACTIVATIONS[config.activation]
        self.reader = CellReader(np.ones(n_features), {LABELS_KEY: [n_labels]}, np.ones(n_labels))
        self._seeds, self._generators = seeds, {}  # type: ignore[var-annotated]

        inputs = torch.arange(n_features) if input_features is None else torch.tensor(input_features)
        codes = torch.zeros(n_features) if library_of_feature is None else torch.tensor(library_of_feature)
        pseudocounts = [[[compute_pseudocount(member, typical_detected or n_features)]] for member in configs]
        self.register_buffer("input_features", inputs, persistent=False)
        self.register_buffer("libraries", F.one_hot(codes.long()).float(), persistent=False)
        self.register_buffer("pseudocount", torch.tensor(pseudocounts), persistent=False)
        self.register_buffer("alpha", torch.tensor([[member.alpha] for member in configs]))
        self.register_buffer("beta", torch.tensor([[member.beta] for member in configs]))
        self.register_buffer("input_center", torch.zeros(len(inputs)))
        self.register_buffer("input_scale", torch.ones(len(inputs)))
        self.register_buffer("inverse_dispersion", torch.ones(n_features))

        self.encoder = self._build_layers([len(inputs), *config.encoder_widths, 2 * self.masked_dim_count], True)
        self.decoder = self._build_layers([self.masked_dim_count, *config.decoder_widths, n_features], False)
        if config.loss == "nb":
            self.register_buffer("input_label_means", torch.zeros(n_labels, len(inputs)))
        if self.residual_dim_count:
            self.register_buffer("input_label_effects", torch.zeros(n_labels, len(inputs)))
            self.free_encoder = StackedLinear(self.n_members, len(inputs), 2 * self.residual_dim_count, transposed=True)
            self.free_decoder = StackedLinear(self.n_members, self.residual_dim_count, n_features)
        for layer in self.get_layers():
            layer.randomize_weights(self.get_generators(torch.device("cpu")), he=config.activation == "relu")

    def _build_layers(self, widths: list[int], is_encoder: bool) -> nn.ModuleList:
        last = len(widths) - 2
        return nn.ModuleList(
            StackedLinear(
                self.n_members, *sizes, bias=is_encoder or index in (0, last), transposed=is_encoder and index == last
            )
            for index, sizes in enumerate(pairwise(widths))
        )

    def get_layers(self) -> list[StackedLinear]:
        """Return every layer, with those of the free dimensions last."""
        return [layer for layer in self.modules() if isinstance(layer, StackedLinear)]

    def get_damped_parameters(self) -> list[nn.Parameter]:
        """Return the weights that predict counts directly, whose steps should shrink with a feature's counts."""
        layers = [*self.decoder, *([self.free_decoder] if self.residual_dim_count else [])]
        return [weight for layer in layers for weight in layer.parameters() if self.config.is_log_linear_count_model]

    def get_generators(self, device: torch.device) -> list[torch.Generator]:
        """Return each member's generator on a device, so that a member does not depend on the others."""
        if device not in self._generators:
            self._generators[device] = [torch.Generator(device).manual_seed(seed) for seed in self._seeds]
        return self._generators[device]

    def _draw_noise(self, sample: Callable[..., Tensor], like: Tensor) -> Tensor:
        generators = self.get_generators(like.device)
        return torch.stack([sample(like.shape[1:], generator=member, device=like.device) for member in generators])

    def stack_minibatch(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return a minibatch with an axis for the members. One of scvi-tools' is the same for all of them."""
        if COUNTS_KEY in tensors and tensors[COUNTS_KEY].ndim == 3:
            return tensors
        inputs = self._get_inference_input(tensors)
        return {name: values.expand(self.n_members, -1, -1) for name, values in inputs.items()}

    def _get_inference_input(self, tensors: dict[str, Tensor], **kwargs: Any) -> dict[str, Tensor]:
        if COUNTS_KEY in tensors:
            return {name: values for name, values in tensors.items() if name != WEIGHTS_KEY}
        counts, memberships = self.reader(tensors)
        return {
            COUNTS_KEY: counts,
            LIBRARY_KEY: counts @ self.libraries.to(counts),
            LABEL_INDEX_KEY: torch.arange(self.n_labels, device=counts.device).expand_as(memberships),
            LABEL_WEIGHT_KEY: memberships,
        }

    def _get_generative_input(
        self, tensors: dict[str, Tensor], inference_outputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return {"z": inference_outputs["z"], "dims": inference_outputs["dims"]}

    def _apply_by_cell(self, step: Callable[..., dict[str, Tensor]], *inputs: Tensor) -> dict[str, Any]:
        """Run a step on tensors that have no axis for the members."""
        if self.n_members > 1:
            raise ValueError("A module of several members has no outputs by cell. Call stack_minibatch first.")
        return {name: values[0] for name, values in step(*(values[None] for values in inputs)).items()}

    def get_active_dims(self, label_index: Tensor, label_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the masked dimensions that these labels switch on, and the mask's value in each."""
        config, device = self.config, label_index.device
        per_label = config.dims_per_label
        dims = (label_index[..., None] * per_label + torch.arange(per_label, device=device)).flatten(-2)
        mask = (label_weight * (1 - config.label_smoothing)).repeat_interleave(per_label, dim=-1)
        free = torch.arange(self.n_labels * per_label, self.masked_dim_count, device=device)
        return torch.cat([dims, free.expand(*dims.shape[:-1], -1)], dim=-1), F.pad(mask, (0, len(free)), value=1.0)

    def transform_counts(self, counts: Tensor) -> Tensor:
        """Return the encoder's input before it is centred and scaled: a profile that sums to 1 in each library."""
        libraries = self.libraries[self.input_features]
        if counts.shape[-1] > len(self.input_features):
            counts = counts[..., self.input_features]
        values = counts.sqrt() if self.config.transform == "sqrt" else counts
        profiles = values * _expand_libraries((values @ libraries).clamp_min(_TINY).reciprocal(), libraries)
        return (profiles + self.pseudocount[:1]).log().view_as(profiles) if self.config.transform == "log" else profiles

    def standardize_counts(self, counts: Tensor) -> Tensor:
        """Return the encoder's input."""
        return torch.addcmul(-self.input_center * self.input_scale, self.transform_counts(counts), self.input_scale)

    def inference(
        self,
        counts: Tensor,
        library_sizes: Tensor,
        label_index: Tensor,
        label_weight: Tensor,
        inputs: Tensor | None = None,
    ) -> dict[str, Any]:
        """Encode cells that have the labels in `label_index` to the degrees in `label_weight`.

        The outputs are for the masked dimensions that are on, `"dims"`, and then for the free ones. `"z"` is masked,
        and is sampled in training mode. For scvi-tools' minibatches, they are for all dimensions in order, and `"qz"`
        is the posterior before the mask. `inputs` are the standardised counts, if those are at hand.
        """
        if counts.ndim == 2:
            outputs = self._apply_by_cell(self.inference, counts, library_sizes, label_index, label_weight)
            return outputs | {"qz": Normal(outputs["mean"], (0.5 * outputs["log_var"]).exp(), validate_args=False)}
        config = self.config
        hidden = inputs = self.standardize_counts(counts) if inputs is None else inputs
        for layer in self.encoder[:-1]:
            hidden = self.activation(layer(hidden))
            if self.training and config.dropout:
                hidden = hidden * (self._draw_noise(torch.rand, hidden) >= config.dropout) / (1 - config.dropout)
        dims, mask = self.get_active_dims(label_index, label_weight)
        units = torch.cat([dims, dims + self.masked_dim_count], dim=-1)
        mean, log_var = self.encoder[-1].compute_units(hidden, units).chunk(2, dim=-1)
        mean = self._center_means(mean, dims)
        if self.residual_dim_count:
            effects = F.embedding_bag(
                label_index.flatten(0, 1),
                self.input_label_effects,
                per_sample_weights=label_weight.flatten(0, 1).to(self.input_label_effects),
                mode="sum",
            )
            free_mean, free_log_var = self.free_encoder(inputs - effects.view_as(inputs)).chunk(2, dim=-1)
            mean, log_var = torch.cat([mean, free_mean], dim=-1), torch.cat([log_var, free_log_var], dim=-1)
            mask = F.pad(mask, (0, self.residual_dim_count), value=1.0)
        log_var = log_var.clamp(max=_MAX_LOG_VARIANCE)
        z = mean + (0.5 * log_var).exp() * self._draw_noise(torch.randn, mean) if self.training else mean
        outputs = {"z": z * mask, "dims": dims, "mask": mask, "mean": mean, "log_var": log_var, "hidden": hidden}
        return outputs | {COUNTS_KEY: counts, LIBRARY_KEY: library_sizes}

    def _center_means(self, means: Tensor, dims: Tensor) -> Tensor:
        """Subtract, in a linear encoder of counts, what its weights give for the mean input of each dimension's label.

        That keeps a label's latent values centred on the prior. Otherwise their scale drifts in training.
        """
        if self.config.loss != "nb" or self.config.encoder_widths:
            return means
        weights = self.encoder[0].weight[:, : self.masked_dim_count].unflatten(1, (self.n_labels, -1))
        centers = torch.linalg.vecdot(weights, self.input_label_means[:, None]).flatten(1)
        return means - centers.gather(1, dims.flatten(1)).view_as(dims)

    def generative(self, z: Tensor, dims: Tensor) -> dict[str, Tensor]:
        """Decode to `"logits"`, the log proportions up to a constant. `"label_logits"` lack the residual dimensions."""
        if z.ndim == 2:
            return self._apply_by_cell(self.generative, z, dims)
        first, *others = self.decoder
        logits = first.apply_to_sparse(z[..., : dims.shape[-1]], dims)
        for layer in others:
            logits = layer(self.activation(logits))
        if z.shape[-1] == dims.shape[-1]:
            return {"logits": logits, "label_logits": logits}
        return {"logits": logits.detach() + self.free_decoder(z[..., dims.shape[-1] :]), "label_logits": logits}

    def compute_reconstruction_loss(self, logits: Tensor, counts: Tensor, library_sizes: Tensor) -> Tensor:
        """Return each cell's loss. The negative binomial's lacks the terms of :meth:`compute_likelihood_constant`."""
        config = self.config
        if config.loss == "nb":
            log_sizes = _expand_libraries(library_sizes.clamp_min(_TINY).log(), self.libraries)
            return _NegativeBinomialLoss.apply(logits, log_sizes, counts, self.inverse_dispersion)
        target = F.normalize(counts.sqrt() if config.transform == "sqrt" else counts, p=1, dim=-1)
        if config.floor:
            target = (target + self.pseudocount) / (1 + self.n_features * self.pseudocount)
        if config.loss == "squared":
            return F.mse_loss(logits.softmax(-1), target, reduction="none").sum(-1)
        return -(logits.log_softmax(-1) * target).sum(-1)

    def compute_likelihood_constant(self, counts: Tensor) -> Tensor:
        """Return the part of each cell's negative log-likelihood that no weight affects, and that training omits."""
        if self.config.loss != "nb":
            return counts.new_zeros(counts.shape[:-1])
        theta = self.inverse_dispersion
        return ((counts + 1).lgamma() + theta.lgamma() - (counts + theta).lgamma()).sum(-1)

    def compute_kl_divergence(self, inference_outputs: dict[str, Tensor]) -> Tensor:
        """Return each cell's divergence from the prior, over the dimensions that are on."""
        config, mean = self.config, inference_outputs["mean"]
        prior_mean = F.pad(
            mean.new_full(inference_outputs["dims"].shape[-1:], config.latent_offset), (0, self.residual_dim_count)
        )
        log_ratio = inference_outputs["log_var"] - 2 * float(np.log(config.latent_scale))
        terms = ((mean - prior_mean) / config.latent_scale).square() + log_ratio.exp() - 1 - log_ratio
        total = 0.5 * (terms * inference_outputs["mask"].abs()).sum(-1)
        return total if config.kl_reduction == "sum" else total / self.n_latent

    def compute_penalty(self) -> Tensor | float:
        """Return each member's penalty on its weights."""
        penalties = (self.config.l1_penalty, torch.abs), (self.config.l2_penalty, torch.square)
        return sum(
            strength * size(layer.weight).sum((1, 2))
            for strength, size in penalties
            if strength
            for layer in self.decoder
        )

    def loss(
        self,
        tensors: dict[str, Tensor],
        inference_outputs: dict[str, Tensor],
        generative_outputs: dict[str, Tensor],
        kl_weight: float | Tensor = 1.0,
    ) -> LossOutput:
        """Sum the members' losses. The reconstruction and KL terms include `alpha` and `beta`.

        For a stacked minibatch, `extra_metrics["members"]` holds each member's loss and its two terms without those
        weights. Cells count by the minibatch's `"weights"`, if it has any.
        """
        is_stacked = generative_outputs["logits"].ndim == 3
        outputs = inference_outputs | generative_outputs
        if not is_stacked:
            outputs = {name: values[None] for name, values in outputs.items() if isinstance(values, Tensor)}
        data = outputs[COUNTS_KEY], outputs[LIBRARY_KEY]
        reconstruction, kl = (
            self.compute_reconstruction_loss(outputs["logits"], *data),
            self.compute_kl_divergence(outputs),
        )
        if not (is_stacked and self.training):
            reconstruction = reconstruction + self.compute_likelihood_constant(data[0])
        weights = tensors.get(WEIGHTS_KEY, 1.0)
        losses = (weights * (self.alpha * reconstruction + self.beta * kl_weight * kl)).mean(
            -1
        ) + self.compute_penalty()
        total = losses.sum()
        if self.residual_dim_count and self.training and outputs["label_logits"].requires_grad:
            label_loss = self.compute_reconstruction_loss(outputs["label_logits"], *data)
            total = total + (weights * self.alpha * label_loss).mean(-1).sum()
        terms = self.alpha * reconstruction, self.beta * kl
        if not is_stacked:
            return LossOutput(loss=total, reconstruction_loss=terms[0][0], kl_local=terms[1][0])
        members = torch.stack([losses, (weights * reconstruction).mean(-1), (weights * kl).mean(-1)], dim=1).detach()
        return LossOutput(
            loss=total,
            reconstruction_loss=terms[0],
            kl_local=terms[1],
            n_obs_minibatch=kl.shape[1],
            extra_metrics={"members": members},
        )

    def compute_unmasked_loss(
        self, inference_outputs: dict[str, Tensor], label_index: Tensor, label_weight: Tensor
    ) -> Tensor:
        """Return the squared excess over 0, in units of the prior, of one more label's dimensions in each cell.

        That label is the previous cell's, unless the cell has it too. This teaches the encoder what other labels'
        cells look like, at a cost that does not grow with the number of labels.
        """
        other_index, other_weight = label_index.roll(1, dims=1), label_weight.roll(1, dims=1).relu()
        own_weight = ((other_index[..., None] == label_index[..., None, :]) * label_weight[..., None, :]).sum(-1)
        dims, mask = self.get_active_dims(other_index, other_weight * (own_weight == 0))
        mask = mask * (dims < self.n_labels * self.config.dims_per_label)
        means = self._center_means(self.encoder[-1].compute_units(inference_outputs["hidden"], dims), dims)
        return 0.5 * ((means.relu() / self.config.latent_scale).square() * mask).sum(-1).mean(-1).sum()

    @torch.no_grad()
    def sample(self, tensors: dict[str, Tensor]) -> Tensor:
        """Return the decoded profiles, which sum to 1."""
        return self(tensors, compute_loss=False)[1]["logits"].softmax(-1)

    @torch.no_grad()
    def decode_labels(self, label_index: Tensor, label_weight: Tensor, latent: Tensor) -> Tensor:
        """Return what rankings are read from, for these memberships and each member's value of each dimension.

        A log-linear decoder gives its log profiles. Any other gives the product of its weights,
        as in the paper.
        """
        if self.config.decoder_widths:
            memberships = label_weight.new_zeros(*label_weight.shape[:-1], self.n_labels)
            return memberships.scatter_add(-1, label_index, label_weight) @ self.multiply_first_layers(
                len(self.decoder)
            )
        dims, mask = self.get_active_dims(label_index, label_weight)
        logits = self.generative(latent.gather(1, dims.flatten(1)).view_as(mask) * mask, dims)["logits"]
        return logits if self.config.loss == "nb" else logits.log_softmax(-1)

    @torch.no_grad()
    def multiply_first_layers(self, layer_count: int) -> Tensor:
        """Multiply the decoder's first weight matrices, summing over each label's latent dimensions."""
        identity = torch.eye(self.n_labels, device=self.device).repeat_interleave(self.config.dims_per_label, dim=1)
        start = F.pad(identity, (0, self.masked_dim_count - identity.shape[1])).expand(self.n_members, -1, -1)
        return reduce(torch.bmm, [layer.matrix for layer in list(self.decoder)[:layer_count]], start)

    @torch.no_grad()
    def multiply_last_layers(self, skipped_count: int) -> Tensor:
        """Multiply the decoder's weight matrices after the first `skipped_count`."""
        return reduce(torch.bmm, [layer.matrix for layer in list(self.decoder)[skipped_count:]]).detach().clone()


def _expand_libraries(by_library: Tensor, libraries: Tensor) -> Tensor:
    """Give each feature its library's value. A single library broadcasts."""
    return by_library if libraries.shape[1] == 1 else by_library @ libraries.T


class _NegativeBinomialLoss(torch.autograd.Function):
    r"""The sum over features of :math:`(x + \theta) \log(1 + \mu / \theta) - x \log(\mu / \theta)`.

    Its gradient comes from the same pass, with one exponential. Through autograd, training takes 1.5 times as long.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_sizes: Tensor, counts: Tensor, theta: Tensor) -> Tensor:
        log_odds = (logits.to(counts) + log_sizes).sub_(theta.log()).clamp_(-30, 30)
        odds, trials = log_odds.exp(), counts + theta
        denominator = odds + 1
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(odds.mul_(trials).div_(denominator).sub_(counts))
        return denominator.log_().mul_(trials).addcmul_(counts, log_odds, value=-1).sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return ctx.saved_tensors[0] * upstream[..., None], None, None, None
