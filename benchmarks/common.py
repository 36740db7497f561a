"""What the benchmarks share: reading and cleaning data, timing, and printing tables."""

import argparse
import os
import time
import warnings
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse

warnings.simplefilter("ignore")
os.environ["TQDM_DISABLE"] = "1"

DATA = Path(os.environ.get("RESVAE_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data"
LABEL_COLUMNS = {"paul15": "cluster", "brain_zeisel": "cell_type_fine"}
NO_TYPE = ["Mis", "unknown", "(none)"]


def parser(description, datasets):
    """Return a parser whose `--data` takes any labelled h5ad files in place of the published data sets."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", nargs="+", default=datasets, help="h5ad files of counts, as FILE or FILE#COLUMN")
    return arguments


def load(name):
    """Read an h5ad file or a published data set (`name:modality` for a MuData), with its labels in `cell_type`."""
    name, _, column = name.partition("#")
    stem, _, modality = name.partition(":")
    path = Path(name) if Path(name).is_file() else DATA / f"{stem}.{'h5mu' if modality else 'h5ad'}"
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Give your own files with --data, or set RESVAE_SHARED.")
    adata = md.read_h5mu(path)[modality].copy() if path.suffix == ".h5mu" else ad.read_h5ad(path)
    adata.obs["cell_type"] = adata.obs[column or LABEL_COLUMNS.get(stem, "cell_type")]
    return adata


def cleaned(name):
    """Read a data set without unlabelled cells, tiny labels, rare features and empty cells."""
    adata = load(name)
    labels = adata.obs["cell_type"].astype(object)
    keep = labels.notna() & ~labels.isin(NO_TYPE) & (labels.map(labels.value_counts()) >= 10)
    adata.obs["cell_type"] = labels.astype(str)
    adata = adata[keep.to_numpy()]
    adata = adata[:, np.ravel((adata.X > 0).sum(axis=0)) >= 3]
    adata = adata[np.ravel(adata.X.sum(axis=1)) > 0].copy()
    adata.obs["cell_type"] = adata.obs["cell_type"].astype("category")
    return adata


def halves(adata, seed):
    """Split each label's cells at random."""
    rng, first = np.random.default_rng(seed), np.zeros(adata.n_obs, bool)
    for cells in adata.obs.groupby("cell_type", observed=True).indices.values():
        first[rng.permutation(cells)[: len(cells) // 2]] = True
    return adata[first].copy(), adata[~first].copy()


def logged(adata):
    """Return a copy with log1p of counts per 10,000."""
    adata = adata.copy()
    adata.X = adata.X.astype(np.float32)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def seconds(call, *args, **kwargs):
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def show(table):
    print(table.round(3).to_string(), end="\n\n", flush=True)


def run_parts(description, datasets, parts):
    """Run the parts that the command line names, or all. Each takes the data sets' names and yields named rows."""
    arguments = parser(description, datasets)
    arguments.add_argument("parts", nargs="*", help=", ".join(part.__name__ for part in parts))
    options = arguments.parse_args()
    for part in parts:
        if part.__name__ in options.parts or not options.parts:
            names, rows = zip(*part(options.data), strict=True)
            show(pd.DataFrame(rows, pd.Index(names, name=part.__name__)).groupby(level=0, sort=False).mean())


def resampled(adata, n_cells, seed=0):
    """Draw cells with replacement, and thin each a little so that no two are equal."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(adata.n_obs, size=n_cells)
    matrix = adata.X[cells].astype(np.float32)
    matrix.data -= rng.random(matrix.nnz, np.float32) < 0.05
    matrix.eliminate_zeros()
    obs = adata.obs[["cell_type"]].iloc[cells].set_axis([f"{seed}-{cell}" for cell in range(n_cells)])
    return ad.AnnData(matrix, obs, adata.var[[]])


def random_peaks(n_cells, n_peaks, n_labels):
    """Binary peaks at 4% density, of which each label has 1% at three times the rate."""
    rng, blocks = np.random.default_rng(0), []
    label, owner = rng.integers(n_labels, size=n_cells), rng.integers(100, size=n_peaks)
    for cells in np.array_split(label, n_cells // 200):
        rate = np.where(cells[:, None] == owner, np.float32(0.12), np.float32(0.039))
        blocks.append(sparse.csr_matrix(rng.random(rate.shape, np.float32) < rate, dtype=np.float32))
    adata = ad.AnnData(sparse.vstack(blocks, format="csr"))
    adata.obs["cell_type"] = pd.Categorical([f"type {code}" for code in label])
    adata.var_names = [f"chr{1 + peak % 20}:{peak * 1000}-{peak * 1000 + 500}" for peak in range(n_peaks)]
    return adata
