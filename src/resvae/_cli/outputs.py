"""The output directory of `resvae run`, in which only what an earlier run wrote is ever replaced."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TABLE, REPORT = "features.tsv", "report.html"

# The report ends with the names of its run's files, so the directory needs no hidden file to record them.
_FILE_LIST = "<!-- resvae run wrote: {} -->"
_REPORT_WITHOUT_LIST = "resvae 0.1.0, scvi-tools"
_STAGING_PREFIX = ".partial-"
_STAGED_FILE = re.compile(r".+\.(tsv|tsv\.gz|html|gmt|bed|bedpe|h5ad|h5mu)|\.resvae-.+")


@dataclass(frozen=True)
class OutputDirectory:
    """Where a run writes, and the inputs that it must not modify."""

    path: Path
    inputs: list[Path]
    overwrite: bool

    def check(self, names: Iterable[str]) -> None:
        """Raise unless files of these names can be written without loss."""
        names = set(names)
        earlier = self._find_earlier_output(names)
        conflicts = [path for name in sorted(names | earlier) if os.path.lexists(path := self.path / name)]
        for source in self.inputs:
            if self.path.resolve().is_relative_to(source.resolve()) or any(
                path.exists() and source.samefile(path) for path in conflicts
            ):
                raise ValueError(f"Writing to {self.path} would change the input {source}. Choose another --out.")
        for path in conflicts:
            if path.name not in earlier or path.is_dir():
                raise FileExistsError(
                    f"{path} already exists, and no {REPORT} beside it lists it as resvae's output. "
                    "Move it, or choose another --out."
                )
        if conflicts and not self.overwrite:
            raise FileExistsError(
                f"{conflicts[0]} exists. Pass --overwrite to replace earlier output, or choose another --out."
            )

    @contextmanager
    def open(self) -> Iterator[None]:
        """Make sure that the directory can be written to. A new one is removed again if it stays empty."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"--out {self.path} is a file, and must be a directory.")
        for source in self.inputs:
            if not source.exists():
                raise FileNotFoundError(f"{source} does not exist.")
        self.check([TABLE, REPORT])
        new_directories = [directory for directory in (self.path, *self.path.parents) if not directory.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for staging in filter(_is_abandoned, self.path.glob(f"{_STAGING_PREFIX}*")):
                shutil.rmtree(staging, ignore_errors=True)
            self._create_staging_directory().cleanup()
            yield
        finally:
            with suppress(OSError):
                for directory in new_directories:
                    directory.rmdir()

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """Yield a staging directory, whose files replace the earlier output if no error is raised."""
        with self._create_staging_directory() as staging_name:
            staging = Path(staging_name)
            yield staging
            names = {path.name for path in staging.iterdir()}
            with (staging / REPORT).open("a", encoding="utf-8") as report:
                print(_FILE_LIST.format(" ".join(sorted(names))), file=report)
            self.check(names)
            for name in self._find_earlier_output(names) - {REPORT}:
                (self.path / name).unlink()
            # The report is moved first, so that a kill at any moment leaves only files of one run, all of them listed.
            for name in (REPORT, *(names - {REPORT})):
                (staging / name).replace(self.path / name)

    def _create_staging_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.path, prefix=f"{_STAGING_PREFIX}{os.getpid()}-")

    def _find_earlier_output(self, names: set[str]) -> set[str]:
        """Return the files that an earlier run wrote. One of release 0.1.0 is taken to have written `names`."""
        if not (self.path / REPORT).is_file():
            return set()
        report = (self.path / REPORT).read_text(encoding="utf-8", errors="replace")
        present = {path.name for path in self.path.iterdir()}
        if listed := re.search(_FILE_LIST.format("(.*)"), report):
            return present & set(listed[1].split())
        return present & names if _REPORT_WITHOUT_LIST in report and TABLE in present else set()


def _is_abandoned(staging: Path) -> bool:
    """Return whether this is the staging directory of a run that was killed."""
    writer = re.match(r"(\d+)-", staging.name.removeprefix(_STAGING_PREFIX))
    # In a container, a rerun gets the process ID of the run before it.
    if writer and int(writer[1]) != os.getpid() and psutil.pid_exists(int(writer[1])):
        return False
    return (
        os.access(staging, os.R_OK)
        and staging.is_dir()
        and all(_STAGED_FILE.fullmatch(path.name) for path in staging.iterdir())
    )
