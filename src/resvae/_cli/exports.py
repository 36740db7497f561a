"""The files that `resvae run` and `resvae programs` write."""

from __future__ import annotations

import errno
import logging
import re
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd
from mudata import MuData

import resvae as rv
from resvae._data.matrix import choose_modalities
from resvae._data.modalities import Data, get_modalities
from resvae._genomics.peaks import has_peak_names
from resvae.io._text_table import write_text_table

from .annotated import get_annotated_name, write_annotated
from .matrices import Input
from .outputs import REPORT, TABLE, OutputDirectory

logger = logging.getLogger("resvae")

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_LINK_FDR = 0.05


@dataclass(frozen=True)
class Export:
    """The output for the result under `key`."""

    source: Input
    options: Namespace
    key: str

    def list_file_names(self) -> list[str]:
        """Return the names that will be written. The result need not exist yet."""
        names = [name for names, _ in self._iterate_writers() for name in names]
        return [*names, *[get_annotated_name(self.source.data)] * self.options.annotated]

    def write_files(self, directory: OutputDirectory) -> list[str]:
        """Write the files, and return their names. Without space for all of them, the directory is unchanged."""
        with directory.stage() as staging:
            try:
                for names, write in self._iterate_writers():
                    write(*(staging / name for name in names))
            except OSError as error:
                if error.errno not in _NO_SPACE:
                    raise
                raise OSError(
                    f"There is no space in {directory.path} ({error.strerror}). Choose another --out."
                ) from error
            if self.options.annotated:
                _write_copy(self.source, staging / get_annotated_name(self.source.data), directory.path)
            return sorted(path.name for path in staging.iterdir())

    def _iterate_writers(self) -> Iterator[tuple[list[str], Callable[..., object]]]:
        """Yield file names with the function that takes their paths. Each imports its tools only when it is called."""
        data, option = self.source.data, vars(self.options).get
        result = {"modality": self.options.modality, "key": self.key}
        yield [TABLE], lambda path: rv.io.write_table(data, path, **result)
        if option("within"):
            yield ["features_by_level.tsv"], partial(_write_levels, data, result)
        if option("all_features"):
            complete: dict[str, Any] = {"selected": False, "direction": "both", "by_level": bool(option("within"))}
            yield ["all_features.tsv.gz"], lambda path: rv.io.write_table(data, path, **complete, **result)
        for modality, adata in choose_modalities(data, self.options.modality).items():
            infix = "" if modality is None else "." + re.sub(r"[^\w+-]", "_", modality)
            names = (
                [f"sets{infix}.bed", f"background{infix}.bed"]
                if has_peak_names(adata.var_names)
                else [f"sets{infix}.gmt"]
            )
            yield names, partial(_write_sets, data, result | {"modality": modality})
        if option("check_labels"):
            yield ["label_checks.tsv"], partial(_write_cell_table, data, _get_label_checks)
        if self.options.command == "programs":
            yield ["programs.tsv"], lambda path: rv.io.write_table(data, path, name="programs", key=self.key)
            yield ["usage.tsv"], partial(_write_cell_table, data, lambda holder: holder.obsm.get(self.key))
        if option("annotation"):
            yield ["links.tsv", "links.bedpe"], partial(_write_links, data)
        if option("motifs"):
            yield ["motifs.tsv", "transcription_factors.tsv"], partial(_write_motifs, data)
        yield [REPORT], lambda path: rv.io.report(data, path, **result)


def _write_levels(data: Data, result: dict[str, Any], path: Path) -> None:
    table = rv.get.features(data, by_level=True, **result)
    table.insert(0, "within", table.pop("level"))
    write_text_table(table, path)


def _write_sets(data: Data, result: dict[str, Any], path: Path, background: Path | None = None) -> None:
    if background is None:
        rv.io.write_gmt(data, path, **result)
    else:
        rv.io.write_bed(data, path, background=background, **result)


def _get_label_checks(holder: Data) -> pd.DataFrame | None:
    return holder.obs[["label_score", "label_status"]] if "label_status" in holder.obs else None


def _write_cell_table(data: Data, get_table: Callable[[Data], pd.DataFrame | None], path: Path) -> None:
    """Write the object's own table by barcode or, for unpaired modalities, each one's in turn."""
    table = get_table(data)
    if not isinstance(table, pd.DataFrame):
        tables = {name: get_table(adata) for name, adata in get_modalities(data).items()}
        table = pd.concat(tables, names=["modality"]).reset_index("modality")
    write_text_table(table.reset_index(names="barcode"), path)


def _write_links(data: Data, path: Path, bedpe_path: Path) -> None:
    pairs = rv.get.table(data, "peak_links")
    write_text_table(pairs[pairs["pval_adj"] <= _MAX_LINK_FDR], path)
    rv.io.write_bedpe(cast(MuData, data), bedpe_path)


def _write_motifs(data: Data, path: Path, factors_path: Path) -> None:
    rv.io.write_table(data, path, name="motif_scores")
    if not all(has_peak_names(adata.var_names) for adata in get_modalities(data).values() if "resvae" in adata.uns):
        rv.io.write_table(data, factors_path, name="motif_scores_tfs")


def _write_copy(source: Input, path: Path, destination: Path) -> None:
    """Write the annotated copy. If that fails, the other files are kept."""
    try:
        write_annotated(source, path)
    except Exception as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno in _NO_SPACE:
            raise OSError(
                f"There is no space for {path.name} in {destination} ({error.strerror}), so nothing was written there. "
                f"{_save_to_temporary_directory(path.parent)}Choose another --out, or pass --no-annotated."
            ) from error
        reason = " ".join(str(error).split()) or type(error).__name__
        logger.warning("warning: %s is left out, because it cannot be written: %s", path.name, reason)


def _save_to_temporary_directory(staging: Path) -> str:
    """Copy the finished files to a new temporary directory, and return a sentence that names it."""
    backup = None
    try:
        backup = tempfile.mkdtemp(prefix="resvae-")
        for path in staging.iterdir():
            shutil.copy(path, backup)
    except OSError:
        if backup:
            shutil.rmtree(backup, ignore_errors=True)
        return ""
    return f"The tables and the report are in {backup}. "
