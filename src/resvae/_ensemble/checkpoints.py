"""Finished members on disk."""

from __future__ import annotations

import tempfile
import zipfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import joblib
import numpy as np

from resvae._data.members import MemberResult

from .training_task import TrainingTask


class Checkpoints:
    """One file for each member, named by a hash of its inputs, so that other data or settings never match."""

    def __init__(self, directory: Path, task: TrainingTask) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        data_hash, self.directory, self.paths = joblib.hash(task.inputs), directory, {}
        for member in task.members:
            digest = joblib.hash([version("resvae"), data_hash, task.find_training_cells(member), repr(asdict(member))])
            self.paths[member.index] = directory / f"member-{member.index:04d}-{digest}.npz"

    def load(self, index: int) -> MemberResult | None:
        """Return the member if its file is complete."""
        try:
            with self.paths[index].open("rb") as file, np.load(file) as saved:
                return MemberResult(**{name: saved[name][()] for name in saved})
        except (FileNotFoundError, EOFError, TypeError, ValueError, zipfile.BadZipFile):
            return None

    def save(self, result: MemberResult) -> None:
        """Write a member under its final name only once it is complete."""
        with tempfile.TemporaryDirectory(dir=self.directory, prefix=".partial-") as temporary_directory:
            partial_path = Path(temporary_directory) / "member.npz"
            np.savez(partial_path, **vars(result))
            partial_path.replace(self.paths[result.index])
