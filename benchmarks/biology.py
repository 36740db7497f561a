"""Gene sets, links and motifs. `null` reads `--data`; for peaks, set RESVAE_GENES to their genome's BED or GTF file."""

import os
import tempfile
from pathlib import Path

import matplotlib as mpl
import mudata as md
import numpy as np
import pandas as pd
from common import DATA, cleaned, load, random_peaks, run_parts, seconds

import resvae as rv
from resvae._genomics.intervals import read_intervals

REF = DATA / "ref"
REACTOME = REF / "ReactomePathways.gmt"
MOUSE_GENES = REF / "tss_refseq_mm10.bed.gz"
RANDOM_SET_COUNT = 2500  # as many as Reactome has


def iterate_numeric_rows(table, column):
    """Yield the numbers of each row, with `pval_adj` as its logarithm so that rounding keeps it."""
    table = table.set_index(column).select_dtypes("number").drop(columns="pval")
    table["log10 pval_adj"] = np.log10(table.pop("pval_adj"))
    yield from table.to_dict("index").items()


def interferon(_):
    """Reactome's best sets for the cells that Kang et al. stimulated."""
    kang = load("kang_ifnb")
    rv.tl.ensemble(kang, ["cell_type", "condition"])
    rv.tl.enrich(kang, REACTOME)
    yield from iterate_numeric_rows(rv.get.table(kang, "enrich").query("group == 'stim'").head(3), "term")


def links(_):
    """Links between RNA and ATAC in mouse cortex."""
    cortex = md.MuData({name: load(f"multiome_snare_cortex:{name}") for name in ("rna", "atac")})
    cortex = cortex[cortex["rna"].obs["cell_type"] != "Mis"].copy()
    rv.tl.ensemble(cortex, "cell_type")
    rv.tl.link_modalities(cortex, MOUSE_GENES)
    yield from iterate_numeric_rows(rv.get.table(cortex, "link_modalities", modality="atac"), "group")


def draw_random_sets(genes):
    rng = np.random.default_rng(0)
    return {number: rng.choice(genes, rng.integers(10, 200), replace=False) for number in range(RANDOM_SET_COUNT)}


def count_significant(data, name):
    return (rv.get.table(data, name)["pval_adj"] < 0.05).sum()


def null(names):
    """Count the random gene sets that the labels' genes or peaks enrich. All of them are false positives."""
    for name in names:
        adata = cleaned(name)
        rv.tl.ensemble(adata, "cell_type")
        if adata.var_names.str.fullmatch(r".+[:_-]\d+[_-]\d+").all():
            genes = read_intervals(os.environ.get("RESVAE_GENES", MOUSE_GENES))
            rv.tl.enrich_regions(adata, draw_random_sets(genes["name"].unique()), genes)
            yield name, {"false positives": count_significant(adata, "enrich_regions")}
        else:
            rv.tl.enrich(adata, draw_random_sets(adata.var_names))
            yield name, {"false positives": count_significant(adata, "enrich")}


def simulate_large_multiome():
    """100,000 peaks on hg19 and its 20,000 genes, with 30 labels that select 1,000 of each."""
    rng, genes = np.random.default_rng(0), pd.read_table(REF / "genes_hg19.bed.gz")
    near = genes.sample(110_000, replace=True, random_state=0)
    starts = np.abs(near["start"] + rng.integers(-100_000, 100_000, len(near)))
    names = pd.unique(near["#chr"] + ":" + starts.astype(str) + "-" + (starts + 500).astype(str))
    atac, symbols = random_peaks(1200, 100_000, 30), genes["name"].unique()
    rna = atac[:, : len(symbols)].copy()
    atac.var_names, rna.var_names = names[: atac.n_vars], symbols
    data = md.MuData({"rna": rna, "atac": atac})
    return select_large_sets(data)


def select_large_sets(data):
    rv.tl.ensemble(data, "cell_type", n_members=1, config=rv.Config.linear(), cutoff=1000, fdr=None)
    return data


def speed(_):
    """Time each tool, with its files read, and each plot, with its figure drawn."""
    data, bed, rng = simulate_large_multiome(), REF / "genes_hg19.bed.gz", np.random.default_rng(0)
    data["atac"].var["gc"] = rng.beta(20, 20, 100_000)
    matches = pd.DataFrame(rng.random((100_000, 746), np.float32) < 0.1, data["atac"].var_names)
    calls = {
        "enrich": lambda: rv.tl.enrich(data, REACTOME, min_size=1, max_size=None),
        "enrich_regions": lambda: rv.tl.enrich_regions(data, REACTOME, bed, min_size=1, max_size=None),
        "enrich_motifs, 746 precomputed": lambda: rv.tl.enrich_motifs(data, matches, gc="gc"),
        "annotate_peaks": lambda: rv.tl.annotate_peaks(data, bed),
        "link_modalities": lambda: rv.tl.link_modalities(data, bed),
        "pl.enrichment": lambda: draw_plot(rv.pl.enrichment, data, "enrich_regions", fdr=1),
        "pl.peak_distances": lambda: draw_plot(rv.pl.peak_distances, data),
        "pl.links": lambda: draw_plot(rv.pl.links, data),
    }
    assert rv.pl.enrichment  # imports scanpy, which is not the plot's cost
    for name, call in calls.items():
        yield name, {"seconds": seconds(call)}


def draw_plot(plot, *args, **options):
    plot(*args, show=False, **options).figure.canvas.draw()


def scan(_):
    """Time JASPAR's motifs in 10,000 peaks of 500 random bases, and a footprint in 400,000 fragments."""
    import pysam

    data, rng = random_peaks(1200, 10_000, 30), np.random.default_rng(0)
    data.var_names = [f"chr1:{start}-{start + 500}" for start in range(0, 500 * data.n_vars, 500)]
    select_large_sets(data)
    with tempfile.TemporaryDirectory() as directory:
        files = {"motifs": REF / "jaspar_from_muon.jaspar", "genome": Path(directory) / "genome.fa"}
        bases = np.frombuffer(b"ACGT", np.uint8)[rng.integers(4, size=500 * data.n_vars, dtype=np.uint8)]
        files["genome"].write_bytes(b">chr1\n" + bases.tobytes() + b"\n")
        starts = np.sort(rng.integers(len(bases), size=400_000))
        table = {"chrom": "chr1", "start": starts, "end": starts + 150, "cell": rng.choice(data.obs_names, len(starts))}
        pd.DataFrame(table).to_csv(f"{directory}/fragments.tsv", sep="\t", header=False, index=False)
        fragments = pysam.tabix_index(f"{directory}/fragments.tsv", preset="bed")
        scanning = seconds(rv.tl.enrich_motifs, data, **files)
        counting = seconds(rv.tl.footprint, data, fragments, motif="CTCF", **files)
    assert rv.pl.footprint
    n_sites = rv.get.table(data, "footprint").attrs["n_sites"]
    yield (
        "enrich_motifs, 746 scanned",
        {"seconds": scanning, "false positives": count_significant(data, "enrich_motifs")},
    )
    yield "footprint", {"seconds": counting, "sites": n_sites}
    yield "pl.footprint", {"seconds": seconds(draw_plot, rv.pl.footprint, data)}


def readers(_):
    """Time a GTF of GENCODE's size: 62,000 genes in 3.5 million lines and 1.5 GB."""
    extra_attributes = (
        'transcript_type "protein_coding"; level 2; tag "basic"; havana_gene "OTTHUMG00000000961.2"; ' * 3
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "genes.gtf"
        with path.open("w") as file:
            for gene in range(62_000):
                coordinates = f"{gene * 1000 + 1}\t{gene * 1000 + 900}\t.\t+\t."
                names = f'gene_id "ENSG{gene:011}.5"; gene_type "protein_coding"; gene_name "GENE{gene}";'
                kinds = ["gene", *["transcript", *["exon"] * 7, *["CDS"] * 6] * 4]
                file.writelines(f"chr1\tHAVANA\t{kind}\t{coordinates}\t{names} {extra_attributes}\n" for kind in kinds)
        yield "GTF", {"seconds": seconds(read_intervals, path)}


if __name__ == "__main__":
    mpl.use("agg")
    run_parts(__doc__, ["pbmc3k", "multiome_snare_cortex:atac"], [interferon, links, null, speed, scan, readers])
