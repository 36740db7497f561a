import json
import os
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest

import resvae as rv

SHARED = Path(os.environ.get("RESVAE_SHARED", Path(__file__).resolve().parents[2] / "shared"))
QUICK = rv.Config.linear()


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs {path} from the folder of real data; set RESVAE_SHARED")
    return SHARED / path


def real(name):
    path = shared(f"data/{name}")
    return md.read_h5mu(path) if path.suffix == ".h5mu" else ad.read_h5ad(path)


def oracle(name):
    return json.loads((Path(__file__).parent / "oracles" / f"{name}.json").read_text())


def small(**options):
    return rv.datasets.planted_markers(**{"label_sizes": (90, 70, 50), "n_genes": 300, "n_markers": 10} | options)


def run(data, groupby="cell_type", **options):
    """Run a small ensemble, and return the object."""
    rv.tl.ensemble(data, groupby, **{"n_members": 3, "config": QUICK} | options)
    return data


def everything(data, **options):
    return rv.get.features(data, selected=False, **options)


def sets(data, **options):
    return {name: set(own) for name, own in rv.get.feature_sets(data, **options).items()}


def top(data, n, **options):
    return {name: own[:n] for name, own in rv.get.feature_sets(data, selected=False, **options).items()}


def truth(adata):
    return {label: set(genes) for label, genes in adata.var.groupby("marker_of", observed=True).groups.items()}


def jaccard(a, b):
    return len(set(a) & set(b)) / len(set(a) | set(b))


def assert_same_result(a, b):
    pd.testing.assert_frame_equal(everything(a), everything(b), check_exact=True)
    np.testing.assert_array_equal(rv.get.weights(a), rv.get.weights(b))


def saved_and_read(data, path):
    if isinstance(data, md.MuData):
        data.write_h5mu(path)
        return md.read_h5mu(path)
    if path.suffix == ".zarr":
        data.write_zarr(path)
        return ad.read_zarr(path)
    data.write_h5ad(path)
    return ad.read_h5ad(path)
