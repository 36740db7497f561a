"""Which members train side by side in one module."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from resvae._data.members import Member, MemberResult
from resvae.model._devices import get_free_bytes
from resvae.model._training import configure_training, train_members

from .training_cost import count_parameters, estimate_training_bytes
from .training_task import TrainingInputs, TrainingTask

# On a CPU a batch should stay in the cache, and the default members should make one for each of two cores.
_MAX_CPU_BATCH_VALUES, _MAX_CPU_BATCH_MEMBERS = 3_000_000, 10
_MAX_GPU_MEMORY_FRACTION = 0.5  # leaves room for the counts and for fragmentation
_STEP_OVERHEAD_VALUES = 5e5  # a step costs about as much in Python as this many values do


@dataclass(frozen=True)
class MemberBatch:
    """Members that share their inputs and their shape."""

    inputs: TrainingInputs
    members: list[Member]
    is_training: np.ndarray
    """Members by cells."""
    requested: list[int]
    """The indices in `members` of those whose results are needed. The others are padding."""

    def train(self, device: str) -> list[MemberResult]:
        """Train the batch, and return the requested members."""
        inputs = self.inputs
        results = train_members(inputs.dataset, self.members, self.is_training, inputs.prediction_design, device)
        return [results[index] for index in self.requested]

    def train_in_worker(self, device: str, n_threads: int) -> list[MemberResult]:
        """Do the same with `n_threads` of torch's threads."""
        with configure_training(n_threads):
            return self.train(device)

    @property
    def n_bytes(self) -> int:
        """The memory that the batch trains in."""
        return len(self.members) * _estimate_member_bytes(self.inputs, self.members[0])


def estimate_work(task: TrainingTask, member_count: int) -> float:
    """Return the number of values that training touches, as a rough measure of its time on a CPU."""
    config, dataset = task.members[0].config, task.inputs.dataset
    step_count = config.max_epochs * dataset.get_step_count(config, dataset.n_cells)
    return step_count * (member_count * _count_step_values(task.inputs, task.members[0]) + _STEP_OVERHEAD_VALUES)


def batch_members(task: TrainingTask, requested: Collection[int], devices: list[str]) -> list[MemberBatch]:
    """Group the members with the requested indices.

    Rounding depends on a batch's size and on the index in it. On a CPU both follow from the member's index alone, and
    batches are padded, so that neither workers nor checkpoints nor `n_members` change a single bit of a member.
    """
    size, batches = _choose_batch_size(task, devices), []
    for start in range(0, len(task.members), size):
        slots = task.members[start : start + size]
        if not (present := [member for member in slots if member.index in requested]):
            continue
        members, indices = present, list(range(len(present)))
        if devices == ["cpu"]:
            members = [member if member in present else present[0] for member in slots]
            members, indices = members + present[:1] * (size - len(slots)), list(map(slots.index, present))
        batches.append(MemberBatch(task.inputs, members, np.stack([*map(task.find_training_cells, members)]), indices))
    return batches


def _choose_batch_size(task: TrainingTask, devices: list[str]) -> int:
    member = task.members[0]
    if devices[0] != "cpu":
        free_bytes = _MAX_GPU_MEMORY_FRACTION * min(map(get_free_bytes, devices))
        return max(
            min(int(free_bytes / _estimate_member_bytes(task.inputs, member)), -(-len(task.members) // len(devices))), 1
        )
    if member.config.schedule == "plateau":
        return 1  # a member that has stopped would go on costing a CPU as much as the others
    return max(min(_MAX_CPU_BATCH_VALUES // _count_step_values(task.inputs, member), _MAX_CPU_BATCH_MEMBERS), 1)


def _estimate_member_bytes(inputs: TrainingInputs, member: Member) -> int:
    dataset = inputs.dataset
    return estimate_training_bytes(
        member.config, dataset.n_features, dataset.n_labels, dataset.get_batch_size(member.config)
    )


def _count_step_values(inputs: TrainingInputs, member: Member) -> int:
    dataset = inputs.dataset
    weight_count = count_parameters(member.config, dataset.n_features, dataset.n_labels)
    return weight_count + dataset.get_batch_size(member.config) * dataset.n_features
