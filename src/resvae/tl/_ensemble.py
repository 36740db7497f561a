"""The main job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from os import PathLike
from typing import Any, Literal

import numpy as np

from resvae._config import Config
from resvae._data.accessors import resolve_mask, resolve_obs_key, resolve_use
from resvae._data.design import read_design
from resvae._data.matrix import choose_matrix, choose_modalities
from resvae._data.modalities import Data, Names, as_list, get_modality_option
from resvae._data.unmeasured_features import find_partitions
from resvae._ensemble.job import prepare_job
from resvae._ensemble.options import Options, resolve_seed
from resvae._ensemble.run import run_jobs
from resvae._inference.selection import Cutoff
from resvae._storage.results import check_key, write_results


def ensemble(
    data: Data,
    groupby: Names = None,
    *,
    memberships: str | None = None,
    reference: str | Mapping[str, str] | None = None,
    trend_key: str | None = None,
    sample_key: str | None = "auto",
    within: str | None = None,
    modality: Names = None,
    layer: str | Mapping[str, str | None] | None = None,
    use_raw: bool | None = None,
    mask_var: Any = None,
    use: Any = None,
    mask: Any = None,
    gene_symbols: str | Mapping[str, str | None] | None = "auto",
    exclude_unmeasured: bool = True,
    batch_key: Names = None,
    n_members: int = 20,
    config: Config | Sequence[Config] | Mapping[str, Config | Sequence[Config]] | None = None,
    aggregation: Literal["auto", "median", "rra", "maic"] = "auto",
    cutoff: Cutoff = "auto",
    fdr: float | None = 0.05,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    accelerator: str = "auto",
    devices: str | int | Sequence[int] = "auto",
    checkpoint_dir: str | PathLike[str] | None = None,
    key_added: str = "resvae",
) -> None:
    """Find the features that characterise each label, with an ensemble of label-restricted VAEs.

    Parameters
    ----------
    data
        An AnnData or a MuData, in memory, backed or lazy. The matrix may hold counts, normalised counts or their log1p.
    groupby
        An `obs` column of labels, or several. Labels are compared within each column, and with several
        columns a label's markers must hold under the labels of the others.
    memberships
        An `obsm` key: cells by labels, soft or overlapping. A DataFrame's columns name the labels.
        It counts as one more factor.
    reference
        A control, such as `"ctrl"` or `"non-targeting"`, to compare each other label with; or a dict of them by factor.
        `None` compares each label with the rest.
    trend_key
        A numeric `obs` column, such as a dose, an age or a severity score. Its group has the column's name, and
        `log2fc` is per unit.
    sample_key
        The `obs` column of biological replicates, from which the test takes its variance. `"auto"` takes a column of
        donors, or else of samples, by its name; see :doc:`/studies`. `None` takes the cells as independent.
    within
        An `obs` column, such as the cell type, inside each level of which the labels are compared. Getters and plots
        give one level's response with their own `within=`, and otherwise the response that the levels share.
    modality
        For a MuData: a name or several. `None` means every modality that has a matrix.
    layer
        Read this layer and not `X`. For a MuData it may be a dict by modality, like `mask_var`,
        `gene_symbols` and `config`.
    use_raw
        Read `.raw`. `None` does so only if neither `X` nor `layers["counts"]` can be traced to counts.
    mask_var
        A boolean `var` column or array. Only these features are ranked; library sizes still count all.
    use, mask
        scanpy's forms of `layer` and `mask_var`, such as `use=A.layers["counts"]` and `mask="var.selected"`.
        Columns of `obs` may be references from `anndata.acc` too, as in `groupby=A.obs["cell_type"]`.
    gene_symbols
        The `var` column of gene symbols, if the features are identifiers. Tables then have both, and plots show
        symbols. `"auto"` looks for a conventional name such as `feature_name` or `gene_symbol`. `None` uses none.
    exclude_unmeasured
        Leave out the features that a whole sample, batch or label lacks after an outer join of different peak sets
        or gene panels. `False` takes every zero as measured.
    batch_key
        An `obs` column of batches or several, which are modelled and not reported. Floats are a covariate, unless they
        are batch numbers.
    n_members
        The number of VAEs.
    config
        A :class:`resvae.Config`, or a list that the members cycle through. `rv.Config.linear()` is several times as
        fast as the default, and takes every label as right.
    aggregation
        How the members' rankings become one: by robust rank aggregation, by their median weight, or by MAIC.
        `"auto"` is RRA, and the median for the linear estimator.
    cutoff, fdr
        See :func:`select`.
    rng
        A member's seed, cells and settings follow from this and its index.
    n_jobs
        How many cores to use, here and in tools that later read this result. `None` takes all.
        Inside `joblib.parallel_config(backend="dask")` the members spread over the Dask cluster.
    accelerator, devices
        `"auto"`, `"cpu"` or `"gpu"`; and a number of GPUs, a list of their indices, or -1 for all.
    checkpoint_dir
        Save each finished member here, and reuse those that match the data and settings.
    key_added
        Where the result goes.

    Returns
    -------
    Writes these slots of the AnnData, or of each modality:

    `uns[key_added]`
        The result, for :mod:`resvae.get` and :mod:`resvae.pl`. scanpy's `rank_genes_groups` functions read it too.
    `uns[f"{key_added}_{factor}"]`
        With several factors: each one's ranking for scanpy.
    `obs[f"{key_added}_{memberships}"]`
        With `memberships`: each cell's strongest label.
    `obs[f"{key_added}_{factor}"]`
        For labels that are no text or that only the MuData has: a copy that scanpy can plot.
    `obsm[f"{key_added}_label_codes"]`
        Each cell's labels at the time of the run, by which the result follows renamed labels.

    Examples
    --------
    >>> import resvae as rv, scanpy as sc
    >>> adata = sc.datasets.krumsiek11()
    >>> rv.tl.ensemble(adata, groupby="cell_type")
    >>> rv.get.features(adata, "Ery").feature[0]
    'EKLF'
    """
    keys = {"groupby": groupby, "memberships": memberships, "trend_key": trend_key}
    keys |= {"sample_key": sample_key, "within": within, "batch_key": batch_key}
    groupby, memberships, trend_key, sample_key, within, batch_key = starmap(resolve_obs_key, keys.items())
    chosen, groupby, batch_keys = choose_modalities(data, modality), as_list(groupby), as_list(batch_key)
    check_key(data, key_added)
    options = Options(
        reference,
        n_members,
        None,
        aggregation,
        cutoff,
        fdr,
        resolve_seed(rng),
        n_jobs,
        accelerator,
        devices,
        checkpoint_dir,
    )
    columns = {name: name for name in groupby}
    for soft_factor in (memberships, trend_key):
        if soft_factor is not None:
            columns[str(soft_factor)] = f"{key_added}_{soft_factor}".replace("/", "_")

    jobs, strongest = {}, {}
    for name, adata in chosen.items():
        get_option = partial(get_modality_option, data, name)
        with name_modality_in_errors(name):
            design = read_design(
                data,
                name,
                groupby,
                memberships=memberships,
                batch_keys=batch_keys,
                sample_key=sample_key,
                within=within,
                trend_key=trend_key,
            )
            own_layer, own_use_raw = resolve_use(get_option(use), get_option(layer), use_raw)
            matrix = choose_matrix(
                adata,
                layer=own_layer,
                use_raw=own_use_raw,
                mask_var=resolve_mask(get_option(mask), get_option(mask_var)),
                gene_symbols=get_option(gene_symbols, default="auto"),
            )
            if exclude_unmeasured:
                matrix = replace(matrix, partitions=find_partitions(data, name, [design.samples, *design.factors]))
            jobs[name] = prepare_job(
                matrix, design, replace(options, config=get_option(config), aggregation=aggregation)
            )
        strongest[name] = {
            columns[factor.name]: factor.get_strongest_labels() for factor in design.factors if factor.soft
        }

    settings = {"groupby": groupby, "memberships": memberships, "batch_key": batch_keys or None, "columns": columns}
    results = run_jobs(jobs, {name: adata.obs_names for name, adata in chosen.items()}, settings)
    write_results(data, key_added, results, obs=strongest)


@contextmanager
def name_modality_in_errors(modality: str | None) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the modality's name."""
    try:
        yield
    except ValueError as error:
        if modality is not None:
            error.args = (f"Modality {modality!r}: {error}",)
        raise
