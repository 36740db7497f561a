"""`resvae predict`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import resvae as rv

_KEY = "predicted"
_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


def execute(options: Namespace) -> None:
    """Label the cells of a file, and write a table of them."""
    reference = _find_result_file(options.reference)
    _check_paths(options, reference)
    import pandas as pd

    from resvae._data.modalities import get_modalities
    from resvae.io._text_table import write_text_table

    from .matrices import open_input

    with open_input(options.input) as source:
        targets: list[Any] = [source.data, *get_modalities(source.data).values()]
        for target in targets:  # only the copy in memory loses an earlier prediction
            if _KEY in target.obs:
                del target.obs[_KEY]
        names = ("groupby", "factor", "modality", "layer", "use_raw", "key")
        arguments = {name: getattr(options, name) for name in names}
        rv.tl.predict(
            source.data, reference, **arguments, exclude_unmeasured=not options.keep_unmeasured, key_added=_KEY
        )
    labelled = next(target for target in targets if _KEY in target.obs)
    table = labelled.obs[[_KEY, f"{_KEY}_confidence", *([f"{_KEY}_cluster"] if options.groupby else [])]]
    if options.probabilities:
        columns = "p_" + labelled.obs[_KEY].cat.categories
        table = pd.concat([table, labelled.obsm[_KEY].set_axis(columns, axis="columns")], axis="columns")
    write_text_table(table.round(4).reset_index(names="barcode"), options.out)
    print(f"Wrote the labels of {len(table):,} cells to {options.out}; {table[_KEY].isna().sum():,} are unknown")


def _find_result_file(path: Path) -> Path:
    """Return the annotated copy, for the output directory of `resvae run`."""
    if not path.is_dir() or path.suffix.lower() == ".zarr":
        return path
    for copy in path.glob("annotated.h5[am][du]"):
        return copy
    raise FileNotFoundError(f"{path} holds no annotated.h5ad or .h5mu. Run 'resvae run' without --no-annotated.")


def _check_paths(options: Namespace, reference: Path) -> None:
    output = options.out
    for source in (options.input, reference):
        if not source.exists():
            raise FileNotFoundError(f"{source} does not exist.")
        if output.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"Writing {output} would change the input {source}. Choose another --out.")
    if not output.name.lower().endswith(_SUFFIXES) or output.is_dir():
        raise ValueError(f"--out {output} must name a .csv or .tsv file.")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {output.parent} for --out. Create it first.")
    if os.path.lexists(output) and not options.overwrite:
        raise FileExistsError(f"{output} exists. Pass --overwrite to replace it, or choose another --out.")
