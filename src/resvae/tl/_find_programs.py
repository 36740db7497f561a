"""Programs that the labels do not explain."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import starmap
from typing import Any, Literal

import numpy as np
import pandas as pd

from resvae._data.accessors import resolve_obs_key
from resvae._data.design import Design
from resvae._data.factors import Factor, encode_hard_factor, encode_one_hot
from resvae._data.matrix import choose_matrix, choose_modalities
from resvae._data.modalities import Data, Names, as_list, get_modality_option, get_obs_column
from resvae._data.nuisance import encode_nuisance_factor
from resvae._data.pairing import pair_modalities
from resvae._data.preparation import prepare_data
from resvae._data.replicates import choose_samples
from resvae._data.unmeasured_features import find_partitions
from resvae._ensemble.options import Options, resolve_seed
from resvae._inference.selection import is_count
from resvae._inference.settings import RunSettings
from resvae._messages import warn
from resvae._storage.result import Result
from resvae._storage.results import check_key, write_results
from resvae._storage.tables import drop_table, write_table
from resvae._threads import get_thread_count

from ._ensemble import name_modality_in_errors

_TOP_FEATURE_COUNT = 8


def find_programs(
    data: Data,
    groupby: Names = None,
    *,
    n_programs: int | Literal["auto"] = "auto",
    batch_key: Names = None,
    sample_key: str | None = "auto",
    modality: Names = None,
    layer: str | Mapping[str, str | None] | None = None,
    use_raw: bool | None = None,
    mask_var: Any = None,
    gene_symbols: str | Mapping[str, str | None] | None = "auto",
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    accelerator: str = "auto",
    key_added: str = "resvae_programs",
) -> None:
    """Find sets of features that vary together within the labels, such as the cell cycle or a stress response.

    The labels take up the known identities, and free dimensions learn the rest. A program is reported only if members
    that trained on different cells both find it. See :doc:`/programs`.

    Parameters
    ----------
    data
        An AnnData or a MuData, in memory, backed or lazy. Modalities that share cells share their programs.
    groupby
        An `obs` column of labels, or several, whose differences are no programs. With `None`, identities are programs.
    n_programs
        `"auto"` reports every program that replicates. A number takes that many, the best replicated first.
    batch_key
        An `obs` column of batches or several, whose differences are no programs either. Floats are a covariate.
    sample_key
        The `obs` column of biological replicates, among which those that have each program are counted. `"auto"`
        takes a column of donors, or else of samples, by its name. It does not affect the programs.
    modality, layer, use_raw, mask_var, gene_symbols, rng, n_jobs, accelerator
        See :func:`ensemble`.
    key_added
        Where the result goes.

    Returns
    -------
    `uns[key_added]`
        Of the AnnData or of each modality: a result whose groups are the programs. Getters, plots, enrichment and
        exports read it with `key=key_added`. Its statistics compare a program's active cells with the other cells of
        the same labels.
    `obsm[key_added]`
        Of the AnnData or the MuData: a DataFrame of cells by programs, in standard deviations above the label's
        inactive cells.
    `rv.get.table(data, "programs", key=key_added)`
        For each program: its `top_features`, `confidence` and `active_fraction`, and the label that it `resembles` if
        it is likely ambient RNA or doublets. With samples, also `n_samples` and `holds_across_samples`.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((100, 100), n_genes=200)
    >>> rv.tl.find_programs(adata)
    >>> adata.obsm["resvae_programs"].columns.tolist()
    ['program_1', 'program_2']
    """
    from resvae._ensemble.programs import MEMBER_COUNT, ProgramInput, run_programs  # imports torch

    keys = {"groupby": groupby, "batch_key": batch_key, "sample_key": sample_key}
    groupby, batch_key, sample_key = starmap(resolve_obs_key, keys.items())
    chosen, groupby, batch_keys = choose_modalities(data, modality), as_list(groupby), as_list(batch_key)
    check_key(data, key_added)
    if not (is_count(n_programs) or n_programs == "auto"):
        raise ValueError(f"n_programs must be 'auto' or a whole number of at least 1, not {n_programs!r}.")
    if len({*groupby, *batch_keys}) < len(groupby) + len(batch_keys):
        raise ValueError(f"A column is given twice in groupby={groupby!r} and batch_key={batch_keys!r}.")
    options = Options(n_members=MEMBER_COUNT, seed=resolve_seed(rng), n_jobs=n_jobs, accelerator=accelerator)
    inputs = []
    for name, adata in chosen.items():
        get_option = partial(get_modality_option, data, name)
        with name_modality_in_errors(name):
            design = _read_design(data, name, adata.n_obs, groupby, batch_keys)
            samples = choose_samples(data, name, sample_key, design.factors)
            matrix = choose_matrix(
                adata,
                layer=get_option(layer),
                use_raw=use_raw,
                mask_var=get_option(mask_var),
                gene_symbols=get_option(gene_symbols, default="auto"),
            )
            matrix = replace(matrix, partitions=find_partitions(data, name, [samples, *design.factors]))
            prepared = prepare_data(
                matrix,
                design,
                max_crossed=0,
                pseudobulks_per_label=1,
                validate=lambda *_: None,
                n_threads=get_thread_count(n_jobs),
            )
        settings = RunSettings(
            groupby=groupby,
            batch_key=batch_keys or None,
            sample_key=None if samples is None else samples.name,
            layer=matrix.layer,
            use_raw=matrix.use_raw,
            scale=str(matrix.scale),
            aggregation="rra",
            rng=options.seed,
            n_jobs=None if n_jobs is None else int(n_jobs),
            version=version("resvae"),
        )
        inputs.append(ProgramInput(matrix, prepared, samples, settings))

    names, usages = list(chosen), []
    results: dict[str | None, Result] = {}
    tables: list[tuple[list[str | None], pd.DataFrame]] = []
    for indices, paired in pair_modalities(
        [each.data for each in inputs], [each.obs_names for each in chosen.values()]
    ):
        count, first_number = None if n_programs == "auto" else n_programs, 1 + sum(len(table) for _, table in tables)
        programs = run_programs([inputs[index] for index in indices], paired, count, first_number, options)
        group = [names[index] for index in indices]
        results |= dict(zip(group, programs.results, strict=True))
        programs.table.insert(1, "top_features", pd.array(_list_top_features(programs.results), str))
        tables.append((group, programs.table))
        usage = np.full((data.n_obs, len(programs.table)), np.nan, np.float32)
        for name, obs_indices in zip(group, programs.obs_indices, strict=True):
            is_present = obs_indices >= 0
            usage[_locate_cells(data, name)[obs_indices[is_present]]] = programs.usage[is_present]
        usages.append(pd.DataFrame(usage, data.obs_names, programs.table["group"].tolist()))

    for name in names:
        drop_table(data, key_added, "programs", name)
    write_results(data, key_added, results)
    data.obsm[key_added] = pd.concat(usages, axis=1)
    for group, table in tables:
        for name in group:
            write_table(data, key_added, "programs", table, modality=name, uses_sets=False)
    if not data.obsm[key_added].shape[1]:
        warn("No program was found again in other cells, so the result is empty.")


def _read_design(
    data: Data, modality: str | None, cell_count: int, groupby: list[str], batch_keys: list[str]
) -> Design:
    """Read labels as strata, which are never compared, so that one is enough."""
    labels = [encode_hard_factor(name, get_obs_column(data, modality, name), "within") for name in groupby]
    labels = labels or [Factor("", pd.Index(["all"]), encode_one_hot(np.zeros(cell_count, int), 1), "within")]
    batches = [encode_nuisance_factor(name, get_obs_column(data, modality, name)) for name in batch_keys]
    return Design((*labels, *batches), np.ones(cell_count, bool))


def _locate_cells(data: Any, modality: str | None) -> np.ndarray:
    """Return the rows of a modality's cells in `data`."""
    if modality is None:
        return np.arange(data.n_obs)
    positions = np.ravel(data.obsmap[modality]).astype(int)  # counted from 1, with 0 for an absent cell
    return np.flatnonzero(positions)[np.argsort(positions[positions > 0])]


def _list_top_features(results: list[Result]) -> list[str]:
    """Name each program's best selected features, with equally many from each modality."""
    count = -(-_TOP_FEATURE_COUNT // len(results))
    return [
        ", ".join(
            name
            for result in results
            for name in result.display_names[result.get_ranking(row, "up", selected=True)[:count]]
        )
        for row in range(len(results[0].groups))
    ]
