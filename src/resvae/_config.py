"""The settings of one member."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin, get_type_hints

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")
_DEFAULT_FREE_DIMS = 10  # as many as scVI's latent space has


@dataclass(frozen=True, kw_only=True)
class Config:
    """The model, loss and schedule of a member.

    The default is a label-restricted VAE of counts, which RAdam with Lookahead trains on minibatches of cells.
    :meth:`linear` trains nothing, and :meth:`paper` is the published model.

    Parameters
    ----------
    estimator
        `"linear"` is least squares on log pseudobulks. It reads only `floor`, `spread`, `pools_per_label`, `holdout`,
        `contrast` and `prior_cells`.
    encoder_widths, decoder_widths
        Hidden layers, in the order in which data flows. A decoder without any is log-linear,
        so that its weights are exactly its response to each label.
    dims_per_label
        Latent dimensions that each label switches on.
    free_dims
        Latent dimensions that are on in every cell. With `loss="nb"` they model what the labels leave unexplained,
        and do not affect the markers. `None` is 10 for that loss, and otherwise 0.
    activation
        `"relu"` layers start from He uniform weights, the others from Glorot uniform.
    latent_offset, latent_scale
        The mean and the standard deviation of the prior.
    label_smoothing
        Memberships are multiplied by one minus this.
    dropout
        In the encoder's hidden layers.
    transform
        The encoder reads a cell's square roots of counts divided by their sum, its proportions, or the logs of its
        proportions plus `floor`.
    floor
        A pseudocount added to every feature of a profile, which keeps rarely seen features from the top ranks. It
        holds for profiles that sum to 1 and cells with 700 detected features, and shrinks for deeper cells. Raise it
        for better expressed markers, lower it for more specific ones.
    loss
        `"nb"` is the negative binomial likelihood of the counts, given the library size. The others are the
        cross-entropy and the squared error of the profile, which is of square roots if `transform="sqrt"`.
    alpha, beta
        Weights of the reconstruction loss and of the KL divergence.
    kl_reduction
        Over latent dimensions. With `"mean"` the effect of `beta` shrinks as labels are added.
    l1_penalty, l2_penalty
        On the decoder's weight matrices.
    spread
        In an ensemble, each member's `alpha`, `beta` and `floor` lie within this factor of the values given.
    max_features
        With `loss="nb"` and a log-linear decoder, the encoder reads this many informative features. In an ensemble
        the decoder is trained on those too, and is then refitted for all features on the latent values.
    max_cells
        In that ensemble, members train on a sample of this many cells, or of 100 for each label if that is more.
    pools_per_label
        Without samples, each label's cells are dealt into this many pseudobulks, which members hold out whole.
        `None` is 10.
    holdout
        The fraction of each label's cells, or of the samples, that a member never trains on, rounded to one in a
        whole number. At one half, members differ from each other as much as sampling noise would make
        whole studies differ.
    batch_size
        In an ensemble, `None` is 48 cells, or one for each label up to 256. In a single model it is 128.
    steps_per_epoch
        Minibatches in an epoch, drawn so that labels are about equally likely. `None` is one shuffled pass.
    max_epochs
        The length of training, unless the plateau schedule stops it sooner.
    schedule
        `"linear"` lowers the rate to zero. `"plateau"` monitors the loss of the held-out cells: it divides the rate
        by 5 after `lr_patience` epochs without improvement, and stops after `stop_patience`.
    lr_patience, stop_patience
        See `schedule`.
    learning_rate, momentum, second_moment, eps
        Of RAdam. A `learning_rate` of `None` is 0.12 for a log-linear decoder of counts, and otherwise 0.025.
    lookahead_steps, lookahead_rate
        Lookahead moves its slow weights by `lookahead_rate` every `lookahead_steps` steps.
    scale_input
        Centre and scale the encoder's input. Proportions are too small to learn from in a short training.
    init_from_mean
        Start the latent mean at the offset, and a log-linear decoder of counts at the linear estimator. Other decoders
        start at the mean profile. `False` starts from random weights.
    contrast
        Within a factor, `"fold"` is a label's log fold change over the mean of the other labels, and `"center"`
        the mean of its log fold changes over each of them.
        `"zscore"` standardises each feature's weights across the labels.
        A decoder with hidden layers has no exact fold changes; its weights are centred unless they are z-scored.
    prior_cells
        A comparison of this many cells has twice the `floor`, and one of many more cells has just the `floor`.
        This keeps chance counts in a small label from the top ranks.

    Examples
    --------
    >>> import resvae as rv
    >>> rv.Config(free_dims=2).free_dims
    2
    >>> rv.Config.paper(max_epochs=50).decoder_widths
    (256, 512)
    """

    estimator: Literal["vae", "linear"] = "vae"
    encoder_widths: tuple[int, ...] = ()
    decoder_widths: tuple[int, ...] = ()
    dims_per_label: int = 1
    free_dims: int | None = None
    activation: Literal["mish", "relu", "tanh"] = "mish"
    latent_offset: float = 10.0
    latent_scale: float = 3.0
    label_smoothing: float = 0.0
    dropout: float = 0.0
    transform: Literal["sqrt", "identity", "log"] = "sqrt"
    floor: float = 4e-5
    loss: Literal["nb", "multinomial", "squared"] = "nb"
    alpha: float = 1.0
    beta: float = 1.0
    kl_reduction: Literal["sum", "mean"] = "sum"
    l1_penalty: float = 0.0
    l2_penalty: float = 0.0
    spread: float = 1.0
    max_features: int = 600
    max_cells: int = 12_000
    pools_per_label: int | None = None
    holdout: float = 0.5
    batch_size: int | None = None
    steps_per_epoch: int | None = 12
    max_epochs: int = 6
    schedule: Literal["linear", "plateau"] = "linear"
    lr_patience: int = 30
    stop_patience: int = 90
    learning_rate: float | None = None
    momentum: float = 0.8
    second_moment: float = 0.98
    eps: float = 1e-12
    lookahead_steps: int = 6
    lookahead_rate: float = 0.5
    scale_input: bool = True
    init_from_mean: bool = True
    contrast: Literal["fold", "center", "zscore"] = "fold"
    prior_cells: float = 12.0

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _validate_field(field.name, getattr(self, field.name)))
        if self.weights_are_log_folds and self.latent_offset < 1:
            raise ValueError(f"latent_offset must be at least 1 without decoder_widths, not {self.latent_offset!r}.")
        if self.schedule == "plateau" and self.holdout == 0:
            raise ValueError("schedule='plateau' monitors held-out cells, so holdout must be above 0.")
        if self.estimator == "linear" and self.decoder_widths:
            raise ValueError(f"estimator='linear' has no hidden layers, but decoder_widths={self.decoder_widths!r}.")

    @property
    def weights_are_log_folds(self) -> bool:
        """Whether a member's contrasted weights are natural log fold changes of its decoded profiles."""
        return self.contrast != "zscore" and not self.decoder_widths

    @property
    def is_log_linear_count_model(self) -> bool:
        """Whether the decoder is a regression of counts on the latent values, so that features can be refitted."""
        return self.estimator == "linear" or (self.loss == "nb" and not self.decoder_widths)

    @property
    def shared_settings(self) -> Config:
        """The configuration without the fields in which the members of one module may differ."""
        return replace(self, alpha=1.0, beta=1.0, floor=float(self.floor > 0))

    @property
    def initial_rate(self) -> float:
        """`learning_rate`, with `None` resolved."""
        return self.learning_rate or (0.12 if self.is_log_linear_count_model else 0.025)

    @property
    def free_dim_count(self) -> int:
        """`free_dims`, with `None` resolved."""
        return _DEFAULT_FREE_DIMS * (self.loss == "nb") if self.free_dims is None else self.free_dims

    @classmethod
    def linear(cls, **overrides: Any) -> Config:
        """Return least squares on log pseudobulks, which trains nothing. Keywords override its fields."""
        return replace(cls(estimator="linear"), **overrides)

    @classmethod
    def paper(cls, **overrides: Any) -> Config:
        """Return the published method (Ten et al. 2023). Keywords override its fields."""
        return cls(**(_PAPER | overrides))


_PAPER: dict[str, Any] = {
    "encoder_widths": (512, 256),
    "decoder_widths": (256, 512),
    "free_dims": 0,
    "latent_scale": 1.0,
    "label_smoothing": 0.1,
    "transform": "identity",
    "floor": 0.0,
    "loss": "squared",
    "kl_reduction": "mean",
    "holdout": 0.2,
    "batch_size": 32,
    "steps_per_epoch": None,
    "max_epochs": 300,
    "schedule": "plateau",
    "learning_rate": 1e-3,
    "momentum": 0.9,
    "second_moment": 0.999,
    "eps": 1e-7,
    "scale_input": False,
    "init_from_mean": False,
    "contrast": "zscore",
    "prior_cells": 0.0,
}

_TYPES = get_type_hints(Config)
_POSITIVE = (lambda value: value > 0, "above 0")
_PROPORTION = (lambda value: 0 <= value < 1, "at least 0 and below 1")
_RANGES = {
    **dict.fromkeys(
        ["free_dims", "floor", "beta", "l1_penalty", "l2_penalty", "prior_cells"], (lambda v: v >= 0, "at least 0")
    ),
    **dict.fromkeys(["label_smoothing", "dropout", "momentum", "second_moment"], _PROPORTION),
    "latent_offset": (lambda value: value >= 0, "at least 0"),
    "holdout": (lambda value: 0 <= value <= 0.5, "from 0 to 0.5"),
    "spread": (lambda value: value >= 1, "at least 1"),
    "lookahead_rate": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
}


def _validate_field(name: str, value: Any) -> Any:
    """Validate a field, and return it as a plain Python value so that it can be hashed and stored."""
    kind = _TYPES[name]
    if get_origin(kind) is Literal or kind is bool:
        choices = get_args(kind) or (True, False)
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
        return choices[choices.index(value)]
    if get_origin(kind) is tuple:
        if not isinstance(value, tuple | list):
            raise TypeError(f"{name} must be a tuple of layer widths, such as (64, 32), not {value!r}.")
        return tuple(_validate_number(name, width, is_integer=True) for width in value)
    if value is None and type(None) in get_args(kind):
        return None
    return _validate_number(name, value, is_integer=float not in (kind, *get_args(kind)))


def _validate_number(name: str, value: Any, *, is_integer: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, Integral if is_integer else Real):
        raise TypeError(f"{name} must be {'a whole' if is_integer else 'a'} number, not {value!r}.")
    number = int(value) if isinstance(value, Integral) and is_integer else float(value)
    in_range, expected = _RANGES.get(name, _POSITIVE)
    if not (math.isfinite(number) and in_range(number)):
        raise ValueError(f"{name} must be {expected}, not {value!r}.")
    return number
