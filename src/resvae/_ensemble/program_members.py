"""Training the members that look for programs, in pairs on disjoint halves of the cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from resvae._config import Config
from resvae._data.covariate_patterns import enumerate_within_groups
from resvae._data.members import Member
from resvae._inference.programs.sample import ProgramSample
from resvae._inference.programs.start import compute_start
from resvae._threads import get_thread_count, map_in_threads
from resvae.model._programs import ProgramDataset, train_programs
from resvae.model._training import configure_training

from .options import Options
from .workers import resolve_local_devices

_MIN_DIM_COUNT = 40
_PENALTY = 2.0  # in standard errors of a loading
_RATE = 2.0  # likewise
_MIN_BATCH_SIZE, _BATCHES_PER_PASS = 32, 10
_EPOCH_COUNT = 3


@dataclass(frozen=True)
class ProgramMembers:
    """Trained members. Those with the indices `2i` and `2i + 1` have disjoint cells."""

    members: list[Member]
    is_training: np.ndarray
    """Members by sampled cells."""
    loadings: np.ndarray
    """Members by dimensions by trained features."""
    loading_error: float
    histories: list[np.ndarray]


def split_cells(rows: np.ndarray, pair_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of members by cells, in which each pair of members halves every design row anew."""
    halves = [
        (enumerate_within_groups(rows, rng) + rng.integers(2, size=rows.max() + 1)[rows]) % 2 for _ in range(pair_count)
    ]
    return np.array([half == side for half in halves for side in (0, 1)])


def train_program_members(sample: ProgramSample, min_program_count: int, options: Options) -> ProgramMembers:
    """Start each member from the factors of its own cells, and train it on those cells."""
    rng = np.random.default_rng([options.seed, 4])
    is_training = split_cells(sample.paired.design_row[sample.cells], options.n_members // 2, rng)
    cell_count, feature_count = len(sample.cells) // 2, sample.residuals.shape[1]
    loading_error = cell_count**-0.5
    config = Config(
        free_dims=max(min(max(_MIN_DIM_COUNT, 2 * min_program_count), feature_count // 3, cell_count // 5), 1),
        l1_penalty=_PENALTY * loading_error,
        learning_rate=_RATE * loading_error,
        batch_size=max(cell_count // _BATCHES_PER_PASS, _MIN_BATCH_SIZE),
        second_moment=0.9,
        steps_per_epoch=_BATCHES_PER_PASS,
        max_epochs=_EPOCH_COUNT,
    )
    members = [Member(index, options.seed, config) for index in range(options.n_members)]
    n_threads = get_thread_count(options.n_jobs)

    def start_member(member: Member) -> np.ndarray:
        own = sample.residuals[is_training[member.index]]
        return compute_start(own, config.free_dim_count, np.random.default_rng(member.seed))

    starts = np.stack(list(map_in_threads(start_member, members, n_threads)))
    work = _EPOCH_COUNT * _BATCHES_PER_PASS * len(members) * (config.batch_size or 0) * feature_count
    device = resolve_local_devices(options, work)[0]
    data, size = ProgramDataset(sample, device), 2 if device == "cpu" else len(members)

    def train_batch(first: int) -> tuple[np.ndarray, list[np.ndarray]]:
        batch = slice(first, first + size)
        return train_programs(data, members[batch], is_training[batch], starts[batch], loading_error)

    with configure_training(1):
        loadings, histories = zip(*map_in_threads(train_batch, range(0, len(members), size), n_threads), strict=True)
    flat_histories = [history for batch in histories for history in batch]
    return ProgramMembers(members, is_training, np.concatenate(loadings), loading_error, flat_histories)
