"""The checked options of a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np

from resvae._config import ACCELERATORS, Config
from resvae._data.members import Member
from resvae._data.modalities import as_list
from resvae._inference.rank_aggregation import AGGREGATIONS
from resvae._inference.selection import Cutoff, SelectionCriteria, is_count
from resvae._messages import check_choice

MAX_MEMBERS = 1000  # RRA's table holds members by features


def resolve_seed(rng: int | np.random.Generator | None) -> int:
    """Return a seed that can be stored."""
    if isinstance(rng, Integral) and rng >= 0:
        return int(rng)
    return int(np.random.default_rng(rng).integers(2**32))


@dataclass(frozen=True)
class Options:
    """The arguments of :func:`resvae.tl.ensemble` that concern neither the matrix nor the design."""

    reference: str | Mapping[str, str] | None = None
    n_members: int = 20
    config: Any = None
    aggregation: str = "auto"
    cutoff: Cutoff = "auto"
    fdr: float | None = 0.05
    seed: int = 0
    n_jobs: int | None = None
    accelerator: str = "auto"
    devices: Any = "auto"
    checkpoint_dir: str | PathLike[str] | None = None
    rule: SelectionCriteria = field(init=False)
    members: list[Member] = field(init=False)

    def __post_init__(self) -> None:
        check_choice("accelerator", self.accelerator, ACCELERATORS)
        check_choice("aggregation", self.aggregation, AGGREGATIONS)
        if not is_count(self.n_members) or self.n_members > MAX_MEMBERS:
            raise ValueError(f"n_members must be a whole number from 1 to {MAX_MEMBERS}, not {self.n_members!r}.")
        if self.n_jobs is not None and (not isinstance(self.n_jobs, Integral) or self.n_jobs == 0):
            raise ValueError(f"n_jobs must be a number of cores, -1 for all, or None, not {self.n_jobs!r}.")
        if isinstance(self.reference, list | tuple | set):
            raise TypeError("reference must be one label, or a dict by factor. rv.tl.compare takes merged labels.")
        configs = [Config()] if self.config is None else as_list(self.config)
        if not configs or not all(isinstance(config, Config) for config in configs):
            raise TypeError(f"config must be an rv.Config or a list of them, not {self.config!r}.")
        members = [
            Member.from_config(index, self.seed, configs[index % len(configs)]) for index in range(self.n_members)
        ]
        object.__setattr__(self, "members", members)
        object.__setattr__(self, "rule", SelectionCriteria(self.cutoff, fdr=self.fdr))
        if self.aggregation == "auto":
            is_linear = all(config.estimator == "linear" and config.weights_are_log_folds for config in configs)
            object.__setattr__(self, "aggregation", "median" if is_linear else "rra")
