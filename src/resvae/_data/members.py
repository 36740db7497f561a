"""A member before and after training."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from resvae._config import Config

HISTORY_COLUMNS = ("loss", "reconstruction", "kl", "validation")
# Multiples of these fill the unit cube evenly, however many members there are.
_EVEN_STEPS = np.sqrt([2, 3, 1.25]) - [0, 0, 0.5]


@dataclass(frozen=True)
class Member:
    """Everything here follows from the ensemble's seed and the member's index."""

    index: int
    ensemble_seed: int
    config: Config

    @classmethod
    def from_config(cls, index: int, ensemble_seed: int, config: Config) -> Member:
        """Return the member with its own `alpha`, `beta` and `floor`, within the configuration's spread."""
        alpha, beta, floor = config.spread ** (2 * ((0.5 + index * _EVEN_STEPS) % 1) - 1)
        perturbed = replace(config, alpha=config.alpha * alpha, beta=config.beta * beta, floor=config.floor * floor)
        return cls(index, ensemble_seed, perturbed)

    @property
    def seed(self) -> int:
        """The seed of the member's initial weights, noise and order of cells."""
        return int(np.random.SeedSequence([self.ensemble_seed, 1, self.index]).generate_state(1)[0])


@dataclass(frozen=True)
class MemberResult:
    """What a trained member returns."""

    index: int
    profiles: np.ndarray
    """Label combinations by features: the log profiles, or the product of a deep decoder's weights. It is empty for a
    count regression, whose profiles are refitted."""
    history: np.ndarray
    """Epochs by `HISTORY_COLUMNS`."""
    diverged: bool
    cell_weights: np.ndarray
    """For each cell of the training dataset: how far it carries its labels' features, from near 0 to 1."""
    free_encoder: np.ndarray
    """Input features by residual dimensions."""
