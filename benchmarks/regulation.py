"""Peak-gene links and motif activity. Each part takes about a minute; `--data` also takes multiome_scicar_a549."""

import resource
import time

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
from common import DATA, run_parts
from scipy import sparse

import resvae as rv
from resvae._genomics.intervals import read_intervals

ASSEMBLIES = {"multiome_snare_cortex": "mm10", "multiome_scicar_a549": "hg19"}
TOP_COUNT = 500
PERMUTATION_COUNT = 3


def read_multiome(name):
    """Return a data set without empty cells, and one start site for each of its genes."""
    mdata = md.read_h5mu(DATA / f"{name}.h5mu")
    has_counts = np.all([np.ravel(adata.X.sum(axis=1)) > 0 for adata in mdata.mod.values()], axis=0)
    genes = read_intervals(DATA / "ref" / f"tss_refseq_{ASSEMBLIES[name]}.bed.gz").drop_duplicates("name")
    return mdata[has_counts].copy(), genes[["chrom", "start", "end", "strand", "name"]]


def compute_links(mdata, genes):
    rv.tl.link_peaks(mdata, genes)
    return rv.get.table(mdata, "peak_links")


def compute_pearson(mdata, pairs):
    """Correlate the log-normalised gene and peak of each pair, after regressing out both log library sizes."""
    sizes = {name: np.ravel(adata.X.sum(axis=1)) for name, adata in mdata.mod.items()}
    basis = np.linalg.qr(np.c_[np.ones(mdata.n_obs), *map(np.log, sizes.values())])[0]
    sides = []
    for name, features in (("rna", pairs["gene"]), ("atac", pairs["peak"])):
        values = sparse.csc_array(sparse.diags_array(np.median(sizes[name]) / sizes[name]) @ mdata[name].X).log1p()
        values = values[:, mdata[name].var_names.get_indexer(features)]
        coordinates = values.T @ basis
        sides.append((values, coordinates, (values * values).sum(axis=0) - (coordinates**2).sum(axis=1)))
    (y, y_coordinates, y_squares), (x, x_coordinates, x_squares) = sides
    covariances = (y * x).sum(axis=0) - (y_coordinates * x_coordinates).sum(axis=1)
    return pd.Series(covariances / np.sqrt(np.maximum(y_squares * x_squares, 1e-12)), pairs.index)


def links(names):
    """Choose the top links in one half of the cells, and evaluate them in the other."""
    for name in names:
        mdata, genes = read_multiome(name)
        halves = [
            mdata[np.sort(cells)].copy()
            for cells in np.array_split(np.random.default_rng(0).permutation(mdata.n_obs), 2)
        ]
        tables = []
        for half in halves:
            rv.tl.ensemble(half, "cell_type")
            table = compute_links(half, genes).set_index(["gene", "peak"], drop=False)
            tables.append(table.assign(pearson=compute_pearson(half, table), significance=-table["pval"]))
        for column in ("pearson", "score", "significance"):
            first, second = (table.nlargest(TOP_COUNT, column) for table in tables)
            held_out = [compute_pearson(halves[1], first).mean(), compute_pearson(halves[0], second).mean()]
            near = [(table["distance"].abs() < 20_000).mean() for table in (first, tables[0])]
            yield (
                f"{name}, {column}",
                {
                    "held-out r x 100": 100 * np.mean(held_out),
                    "in both halves": first.index.isin(second.index).mean(),
                    "enrichment within 20 kb": near[0] / near[1],
                },
            )


def permuted(names):
    """Count the links in all cells, and with the start sites permuted among the modelled genes."""
    for name in names:
        mdata, genes = read_multiome(name)
        rv.tl.ensemble(mdata, "cell_type")
        is_modelled, rng = genes["name"].isin(mdata["rna"].var_names), np.random.default_rng(0)
        for index in range(1 + PERMUTATION_COUNT):
            table = compute_links(mdata, genes)
            found = table[table["pval_adj"] <= 0.05]
            yield (
                f"{name}, {'permuted' if index else 'true'} positions",
                {
                    "links": len(found),
                    "hold within labels": found["holds_within"].sum(),
                    "confidence": found["confidence"].median(),
                    **{f"% p < {level}": 100 * (table["pval"] < level).mean() for level in (0.05, 0.001)},
                },
            )
            genes.loc[is_modelled, "name"] = rng.permutation(genes.loc[is_modelled, "name"].to_numpy())


def random_motifs(names):
    """Score 746 random motifs, each in 0.5 to 20% of the peaks. Every significant one is a false positive."""
    for name in names:
        atac, rng = read_multiome(name)[0]["atac"].copy(), np.random.default_rng(0)
        rv.tl.ensemble(atac, "cell_type", config=rv.Config.linear())
        matches = rng.random((atac.n_vars, 746), np.float32) < np.geomspace(0.005, 0.2, 746)
        atac.var["gc"] = rng.beta(20, 20, atac.n_vars)
        rv.tl.score_motifs(atac, pd.DataFrame(matches, atac.var_names), gc="gc")
        table = rv.get.table(atac, "motif_scores")
        yield (
            name,
            {
                "tests": len(table),
                "false positives": (table["pval_adj"] <= 0.05).sum(),
                "% p < 0.01": 100 * (table["pval"] < 0.01).mean(),
                "sd of the cells' scores": atac.obsm["motif_scores"].to_numpy().std(),
            },
        )


def simulate_counts(labels, names, density, rng):
    """Draw binary counts, of which each label has 1% of the features at three times the rate."""
    marker_of, blocks = rng.integers(100, size=len(names)), []
    for block in np.array_split(labels, len(labels) // 200):
        rates = np.where(block[:, None] == marker_of, np.float32(3 * density), np.float32(density))
        blocks.append(sparse.csr_matrix(rng.random(rates.shape, np.float32) < rates, dtype=np.float32))
    adata = ad.AnnData(sparse.vstack(blocks, format="csr"), var=pd.DataFrame(index=names))
    adata.obs["cell_type"] = pd.Categorical([f"type {label}" for label in labels])
    return adata


def speed(_):
    """Link 20,000 genes and 150,000 peaks in 10,000 cells of 20 labels, with 2,000 and 7,500 detected in a cell."""
    rng = np.random.default_rng(0)
    chroms, starts = np.divmod(np.sort(rng.choice(3_000_000, 150_000, replace=False)) * 1000, 130_000_000)
    peaks = pd.DataFrame({"chrom": [f"chr{chrom + 1}" for chrom in chroms], "start": starts, "end": starts + 500})
    genes = peaks.sample(20_000, random_state=0).assign(strand="+").rename(index="gene{}".format)
    names = [f"{chrom}:{start}-{end}" for chrom, start, end in peaks.to_numpy()]
    labels = rng.integers(20, size=10_000)
    mdata = md.MuData(
        {"rna": simulate_counts(labels, genes.index, 0.1, rng), "atac": simulate_counts(labels, names, 0.05, rng)}
    )
    rv.tl.ensemble(mdata, "cell_type")
    memory_before, start, cpu_start = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        time.perf_counter(),
        time.process_time(),
    )
    rv.tl.link_peaks(mdata, genes)
    yield (
        "link_peaks",
        {
            "seconds": time.perf_counter() - start,
            "CPU seconds": time.process_time() - cpu_start,
            "peak GB before": memory_before / 1e6,
            "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
            "pairs": len(rv.get.table(mdata, "peak_links")),
        },
    )


if __name__ == "__main__":
    run_parts(__doc__, list(ASSEMBLIES)[:1], [links, permuted, random_motifs, speed])
