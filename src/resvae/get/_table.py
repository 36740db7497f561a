"""Tables that tools have stored."""

from __future__ import annotations

import pandas as pd

from resvae._data.modalities import Data
from resvae._storage.tables import read_table


def table(data: Data, name: str, *, modality: str | None = None, key: str = "resvae") -> pd.DataFrame:
    """Return the tidy table that a tool stored, with the tool's settings in its `attrs`.

    Parameters
    ----------
    data
        An object on which the tool has run.
    name
        The tool's `key_added`, which is the tool's own name by default.
    modality
        For a MuData with several results.
    key
        The result that the tool worked on. Tools that read several results, or none, need no key.

    Examples
    --------
    >>> import resvae as rv
    >>> adata = rv.datasets.planted_markers((60, 60), n_genes=200)
    >>> rv.tl.ensemble(adata, "cell_type", config=rv.Config.linear())
    >>> rv.tl.overlap(adata)
    >>> rv.get.table(adata, "overlap")["jaccard"].tolist()
    [1.0, 0.0, 0.0, 1.0]
    """
    return read_table(data, key, name, modality)
