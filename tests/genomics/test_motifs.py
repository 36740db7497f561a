import numpy as np
import pandas as pd
import pysam
import pytest
from scipy import stats

import resvae as rv
from resvae._genomics import sequences
from resvae._genomics.motifs import read_motifs
from resvae._genomics.peaks import parse_peaks

WORD = "GATTACAGGTC"
REVERSED = "GACCTGTAATC"


def matrix(word):
    return 100 * (np.array(list("ACGT"))[:, None] == np.array(list(word)))


def write_fasta(write, bases):
    return write("genome.fa", b">1\n" + np.frombuffer(b"ACGT", np.uint8)[bases].tobytes() + b"\n")


def write_indexed_fragments(write, rows):
    path = write("fragments.tsv", "# header\n" + "".join("\t".join(map(str, row)) + "\n" for row in sorted(rows)))
    return pysam.tabix_index(str(path), preset="bed")


@pytest.mark.parametrize("batch", [10, 10**6])
def test_sites_on_both_strands_and_at_the_edges(write, monkeypatch, batch):
    monkeypatch.setattr(sequences, "_BASES_PER_BATCH", batch)
    text = WORD.lower() + "AAAAAAAAA" + REVERSED + "AAAAAAAAA" + WORD + WORD.replace("C", "N") + "AA" + WORD
    # The third word is cut by the ends of two peaks, and the last ends with its peak and chromosome.
    peaks = parse_peaks(["chr1:0-45", "chr1:45-63", "chr1:63-75"])
    found = sequences.find_motif_sites(
        read_motifs({"m": matrix(WORD)})["m"], write("a.fa", f">1\n{text}\n"), peaks, 1e-6
    )
    assert sorted(found.to_numpy().tolist()) == [["chr1", 0, 11, 1], ["chr1", 20, 31, -1], ["chr1", 64, 75, 1]]


def test_a_short_motif_matches_its_best_word():
    bases = [np.array(["ACGT".index(base) for base in text], np.uint8) for text in ("TTCACGTGTT", "TTCACGTTTT")]
    assert sequences.build_match_mask(read_motifs({"m": matrix("CACGTG")}), bases, 1e-4).toarray().tolist() == [[1, 0]]


def test_random_matches_keep_to_the_threshold():
    bases = [np.random.default_rng(0).integers(4, size=10**6, dtype=np.uint8)]
    hits = pd.concat(sequences.scan_sequences(read_motifs({"m": 1 + 0.96 * matrix(WORD + "A")}), bases, 1e-4))
    # Up to two mismatches pass, which 631 of all words of 12 have. Three would exceed the threshold.
    assert len(hits) == pytest.approx(2e6 * 631 / 4**12, rel=0.3)


def test_planted_motifs_are_found(paired, data_directory):
    rv.tl.enrich_motifs(paired, data_directory / "motifs.jaspar", genome=data_directory / "genome.fa")
    found = rv.get.table(paired, "enrich_motifs", modality="atac").query("pval_adj < 0.05")
    assert found["term"].tolist() == found["group"].tolist() == list(paired.obs["cell_type"].cat.categories)


def test_gc_content_alone_gives_nothing(with_sets, write):
    rng, n_peaks, width = np.random.default_rng(0), 6000, 300
    gc = rng.uniform(0.3, 0.7, n_peaks)
    strong, other = rng.random((n_peaks, width)) < gc[:, None], rng.integers(2, size=(n_peaks, width))
    genome = write_fasta(write, np.where(strong, 1 + other, 3 * other).ravel())
    names = pd.Index([f"chr1:{start}-{start + width}" for start in range(0, n_peaks * width, width)])
    chosen = rng.random(n_peaks) < 0.5 * np.exp(15 * (gc - 0.7))
    adata = with_sets(names, {"rich": names[chosen], "poor": names[gc < 0.34]})
    motifs = {f"{bases}{number}": matrix(rng.choice(list(bases), 7)) for bases in ("GC", "AT") for number in range(15)}
    rv.tl.enrich_motifs(adata, motifs, genome=genome)
    assert rv.get.table(adata, "enrich_motifs")["pval_adj"].min() > 0.05

    # The same matches, unmatched for GC, are all false finds.
    bases = sequences.read_sequences(genome, parse_peaks(names))
    precomputed = pd.DataFrame(
        sequences.build_match_mask(read_motifs(motifs), bases, 1e-4).toarray().T, names, list(motifs)
    )
    with pytest.raises(ValueError, match="must be matched for GC"):
        rv.tl.enrich_motifs(adata, precomputed)
    adata.var["constant"] = 0.5
    rv.tl.enrich_motifs(adata, precomputed, gc="constant", key_added="unmatched")
    assert (rv.get.table(adata, "unmatched")["pval_adj"] < 0.05).sum() >= 28

    adata.var["gc"] = sequences.compute_gc_content(bases)
    renamed = precomputed.set_axis(names.str.replace(":", "-").str.removeprefix("chr"))[::-1]
    rv.tl.enrich_motifs(adata, renamed.astype(pd.SparseDtype(int, 0)), gc="gc", key_added="precomputed")
    pd.testing.assert_frame_equal(rv.get.table(adata, "precomputed"), rv.get.table(adata, "enrich_motifs"))


@pytest.mark.parametrize("confounder", ["accessibility", "width"])
def test_accessibility_or_width_alone_gives_nothing(with_sets, confounder):
    rng, high = np.random.default_rng(0), np.arange(4000) < 1000
    widths = np.where(high & (confounder == "width"), 900, 300)
    names = pd.Index([f"1:{1000 * number}-{1000 * number + width}" for number, width in enumerate(widths)])
    detection_rate = np.where(high & (confounder == "accessibility"), 0.3, 0.02)
    adata = with_sets(names, {"x": names[:200], "y": []}, detection_rate=detection_rate)
    adata.var["gc"] = 0.5
    precomputed = pd.DataFrame(
        {"shared": rng.random(4000) < 0.05 + 0.3 * high, "specific": np.arange(4000) < 50}, names
    )
    rv.tl.enrich_motifs(adata, precomputed, gc="gc")
    table = rv.get.table(adata, "enrich_motifs").query("group == 'x'").set_index("term")
    assert table["pval"]["shared"] > 0.05
    assert table.loc["specific", ["overlap", "expected"]].tolist() == [50, 10]
    assert table["pval"]["specific"] >= stats.hypergeom.sf(49, 1000, 50, 200)
    assert table["pval"]["specific"] < 1e-30
    with pytest.raises(ValueError, match="lacks 1 modelled peaks"):
        rv.tl.enrich_motifs(adata, precomputed[1:], gc="gc")


def test_wrong_genomes(paired, write):
    motifs = {"m": matrix(WORD)}
    for content, message in [(">1\nACGT\n", "assembly that they"), (">x\nA\n", "no chromosome in"), ("x", "FASTA")]:
        with pytest.raises(ValueError, match=message):
            rv.tl.enrich_motifs(paired, motifs, genome=write(f"{len(content)}.fa", content))
    with pytest.raises(ValueError, match="needs genome="):
        rv.tl.enrich_motifs(paired, motifs)


def test_insertions_known_values(with_sets, write):
    adata = with_sets(["chr1:0-500"], {"x": [], "y": []})
    # The centres are the bases 5 and 204.
    sites = pd.DataFrame({"chrom": "1", "start": [0, 200], "end": [10, 210], "strand": ["+", "-"]})
    rows = [(0, 16, "x-1"), (15, 17, "x-1"), (16, 30, "x-1"), (4, 8, "other"), (100, 195, "y-1"), (207, 300, "y-1")]
    fragments = write_indexed_fragments(write, [("chr1", *row, 7) for row in rows])
    rv.tl.footprint(adata, fragments, sites=sites, flank=10)
    found = rv.get.table(adata, "footprint").query("insertions > 0")
    assert found.iloc[:, 1:].to_numpy().tolist() == [
        ["x", -5, 1, 5],
        ["x", 10, 2, 10],
        ["y", -3, 1, 10],
        ["y", 10, 1, 10],
    ]

    adata.obs["barcode"], adata.obs_names = adata.obs_names, ["a", "b"]
    with pytest.raises(ValueError, match=r"barcodes such as 'y-1'.*barcodes="):
        rv.tl.footprint(adata, fragments, sites=sites)
    rv.tl.footprint(adata, fragments, sites=sites, flank=10, barcodes="barcode")
    assert rv.get.table(adata, "footprint")["insertions"].sum() == 5
    with pytest.raises(ValueError, match="tabix"):
        rv.tl.footprint(adata, write("plain.tsv", "chr1\t1\t2\ta\n"), sites=sites)
    with pytest.raises(ValueError, match="Pass either"):
        rv.tl.footprint(adata, fragments)


def test_a_planted_footprint(paired, data_directory):
    files = {"motifs": data_directory / "motifs.jaspar", "genome": data_directory / "genome.fa"}
    rv.tl.footprint(paired, data_directory / "fragments.tsv.gz", motif="type0", **files)
    table = rv.get.table(paired, "footprint", modality="atac")
    inside = table.query("-6 <= position <= 5").groupby("group")["enrichment"].mean()
    assert inside["type0"] < 0.5
    assert inside.drop("type0").between(0.7, 1.4).all()
    assert table.query("group == 'type0' and 6 <= position < 20")["enrichment"].mean() > 0.8


def test_tn5s_preference_is_not_a_footprint(with_sets, write):
    rng, centres = np.random.default_rng(0), np.arange(200, 120_000, 300)
    bases = rng.integers(4, size=120_300)
    bases[centres[:, None] + np.arange(-5, 6)] = 3 * rng.integers(2, size=(len(centres), 11))
    rate = np.where(np.isin(bases, (1, 2)), 3.0, 1.0)
    cuts = rng.choice(len(bases), 150_000, p=rate / rate.sum())
    adata = with_sets(["1:0-500"], {"x": [], "y": []})
    sites = pd.DataFrame({"chrom": "1", "start": centres - 5, "end": centres + 6, "strand": rng.choice([1, -1], 400)})
    fragments = write_indexed_fragments(write, [("1", cut, cut + 1, "x-1") for cut in cuts.tolist()])
    rv.tl.footprint(adata, fragments, sites=sites, genome=write_fasta(write, bases))
    inside = rv.get.table(adata, "footprint").query("group == 'x' and -5 <= position <= 5")
    assert inside["enrichment"].mean() == pytest.approx(0.5, abs=0.05)
    assert inside.eval("enrichment / expected").mean() == pytest.approx(1, abs=0.2)
