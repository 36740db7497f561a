import mudata as md
import numpy as np
import pandas as pd
import pytest
from helpers import saved_and_read
from hypothesis import given
from hypothesis import strategies as st

import resvae as rv
from resvae._genomics.annotation import CHROMOSOME_SPAN, build_layout, find_nearest_genes
from resvae._genomics.domains import DomainSpec, build_domain_mask, compute_domains

GREAT = DomainSpec(5000, 1000, 1_000_000)
# The domains are A [0, 49,000), B [11,000, 1,050,000) and C [2,000,000, 4,000,000).
GENES = pd.DataFrame(
    {"chrom": "chr1", "start": [10_000, 40_000, 3_000_000], "end": [20_000, 50_000, 3_001_000], "strand": list("+-+")},
    list("ABC"),
)
MIDPOINTS = [100, 10_999, 11_000, 48_999, 49_000, 1_049_999, 1_050_000, 1_999_999, 2_000_000, 3_999_999]
PEAKS = [f"chr1:{point - 50}-{point + 50}" for point in MIDPOINTS]
TERMS = {"A": ["A"], "B": ["B"], "AB": ["A", "B"], "C": ["C"]}


@pytest.fixture
def atac(with_sets):
    return with_sets(PEAKS, {"x": PEAKS[:2], "y": PEAKS[-3:]})


def run_enrich_regions(atac, group="x", **options):
    rv.tl.enrich_regions(atac, TERMS, GENES, min_size=1, **options)
    return rv.get.table(atac, "enrich_regions").query("group == @group").set_index("term").loc[list(TERMS)]


def run_annotate_peaks(adata, annotation=None):
    rv.tl.annotate_peaks(adata, annotation)
    return rv.get.table(adata, "annotate_peaks")[["gene", "distance"]].astype(object).fillna("none").to_numpy().tolist()


def test_domains_known_values():
    start, end = compute_domains(build_layout(PEAKS, GENES), GREAT)
    assert list(zip(start, end, strict=True)) == [(0, 49_000), (11_000, 1_050_000), (2_000_000, 4_000_000)]
    start, end = compute_domains(build_layout(PEAKS, GENES), DomainSpec(5000, 1000, 0))
    assert list(zip(start, end, strict=True)) == [(5000, 11_000), (49_000, 55_000), (2_995_000, 3_001_000)]


def test_peaks_against_measured_peaks(atac):
    table = run_enrich_regions(atac)
    assert table["term_size"].tolist() == [4, 4, 6, 2]
    assert table["overlap"].tolist() == [2, 0, 2, 0]
    assert table["pval"].tolist() == pytest.approx([1 / 3, 1, 2 / 3, 1])
    assert table["genes"].tolist() == ["A", "", "A", ""]


def test_genes_of_one_name_keep_their_identifiers(atac):
    genes = GENES.assign(gene_name=["SAME", "B", "SAME"], gene_id=["ENSG1.1", "ENSG2.1", "ENSG3.1"])
    for sets, sizes in [({"1": ["ENSG1"], "3": ["ENSG3"]}, [4, 2]), ({"same": ["SAME"]}, [6])]:
        rv.tl.enrich_regions(atac, sets, genes, min_size=1)
        assert rv.get.table(atac, "enrich_regions").groupby("term")["term_size"].first().tolist() == sizes


def test_one_gene_with_many_peaks_carries_no_set(with_sets):
    starts = 10**7 * np.arange(1, 101)
    genes = pd.DataFrame({"chrom": "1", "start": starts, "end": starts + 9, "strand": "+"}).rename(index="g{}".format)
    peaks = np.array([[f"1:{start + step}-{start + step + 50}" for step in range(0, 2000, 100)] for start in starts])
    adata = with_sets(peaks.ravel(), {"one locus": peaks[0], "ten genes": peaks[:10, 0]})
    rv.tl.enrich_regions(adata, {"set": genes.index[:10]}, genes)
    assert rv.get.table(adata, "enrich_regions")["pval"].tolist() == [pytest.approx(0.1), pytest.approx(0, abs=1e-9)]


def test_a_gene_without_a_strand_has_no_start_site(atac):
    with pytest.warns(UserWarning, match="1 genes have no strand.*'A'"):
        assert run_annotate_peaks(atac, GENES.assign(strand=[".", "-", "+"]))[0] == ["B", 49_850]


@given(
    st.lists(st.tuples(st.sampled_from("12"), st.integers(0, 80), st.sampled_from("+-")), min_size=2, max_size=7),
    st.tuples(st.integers(0, 8), st.integers(1, 4), st.integers(0, 30)),
)
def test_against_a_walk_along_the_bases(sites, extent):
    sites = [("1", *sites[0][1:]), ("2", *sites[1][1:]), *sites[2:]]
    genes = pd.DataFrame(sites, [f"g{number}" for number in range(len(sites))], ["chrom", "start", "strand"])
    points = [(chrom, base) for chrom in "12" for base in range(120)]
    layout = build_layout(
        [f"{chrom}:{base}-{base + 1}" for chrom, base in points], genes.assign(end=genes["start"] + 1)
    )
    found = build_domain_mask(layout, DomainSpec(*extent)).toarray()

    def get_offset(base, tss, strand):
        return base - tss if strand == "+" else tss - base

    def get_basal_domain(tss, strand):
        return [base for base in range(-20, 140) if -extent[0] <= get_offset(base, tss, strand) < extent[1]]

    for name, (chrom, tss, strand) in zip(genes.index, sites, strict=True):
        left = [max(get_basal_domain(*site[1:])) for site in sites if site[0] == chrom and site[1] < tss]
        right = [min(get_basal_domain(*site[1:])) for site in sites if site[0] == chrom and site[1] > tss]
        domain = get_basal_domain(tss, strand)
        near = [base for base in range(120) if -extent[2] <= get_offset(base, tss, strand) < extent[2]]
        domain += [base for base in near if max(left, default=-1) < base < domain[0]] + [
            base for base in near if domain[-1] < base < min(right, default=999)
        ]
        assert found[layout.names.get_loc(name)].tolist() == [c == chrom and base in domain for c, base in points]
    closest = [min(abs(base - site[1]) for site in sites if site[0] == chrom) for chrom, base in points]
    assert find_nearest_genes(layout)["distance"].abs().tolist() == closest
    assert (np.diff(layout.tss // CHROMOSOME_SPAN) >= 0).all()


@pytest.mark.parametrize("form", ["chr{}:{}-{}", "chr{}-{}-{}", "chr{}_{}_{}", "{}:{}-{}"])
def test_distances_at_the_edges(with_sets, write, form):
    # The start sites are the bases 100 and 1099, from 0.
    bed = write("a.bed", "chr1\t100\t200\tF\t0\t+\nchr1\t1000\t1100\tR\t0\t-\n")
    gtf = write("a.gtf", '1\t.\tgene\t101\t200\t.\t+\t.\tgene_id "F";\n1\t.\tgene\t1001\t1100\t.\t-\t.\tgene_id "R";')
    read_spans = [(90, 100), (90, 101), (100, 110), (101, 110), (1090, 1099), (1090, 1100), (1099, 1110), (1100, 1110)]
    adata = with_sets([form.format(1, *span) for span in read_spans], {"x": [], "y": []})
    expected = [["F", -1], ["F", 0], ["F", 0], ["F", 1], ["R", 1], ["R", 0], ["R", 0], ["R", -1]]
    assert run_annotate_peaks(adata, bed) == run_annotate_peaks(adata, gtf) == expected


def test_chromosomes_without_genes(with_sets):
    adata = with_sets(["chr1:0-10", "chrY:0-10"], {"x": [], "y": []})
    with pytest.warns(UserWarning, match="1 peaks are on chromosomes that are not in the annotation: 'chrY'"):
        assert run_annotate_peaks(adata, GENES) == [["A", -9991], ["", "none"]]
    with pytest.raises(ValueError, match=r"no chromosome in common.*'NC_1'"):
        run_annotate_peaks(adata, GENES.assign(chrom="NC_1"))


def test_annotation_that_cannot_place_genes(atac):
    with pytest.raises(ValueError, match="no strands"):
        run_annotate_peaks(atac, GENES.drop(columns="strand"))
    with pytest.raises(ValueError, match="names no genes"):
        run_annotate_peaks(atac, GENES.reset_index(drop=True))
    with pytest.raises(ValueError, match="Pass a GTF file"):
        run_annotate_peaks(atac)
    with pytest.raises(ValueError, match="upstream must be"):
        run_enrich_regions(atac, upstream=-1)


def test_muons_annotation(with_sets):
    import muon

    adata = with_sets(["1-10-20", "1-30-40", "1-50-60", "1-70-80"], {"x": [], "y": []})
    listed = {"peak": ["chr1_30_40", "chr1_10_20", "chr1_50_60"], "gene": ["A;B", "C", ""]}
    muon.atac.tl.add_peak_annotation(
        adata, pd.DataFrame(listed | {"distance": ["900;-7", "0", "0"], "peak_type": ["distal;distal", "promoter", ""]})
    )
    assert run_annotate_peaks(adata) == [["C", 0], ["B", -7], ["", "none"], ["", "none"]]


@pytest.mark.parametrize("identifiers", [False, True])
def test_links_known_values(atac, with_sets, identifiers):
    a, b, c = names = ["ENSG1", "ENSG2", "ENSG3"] if identifiers else "ABC"
    rna = with_sets([*names, "D"], {"y": [c, b], "x": [a, "D"], "only here": []})
    mdata = md.MuData({"peaks": atac, "genes": rna})
    rv.tl.link_modalities(mdata, GENES.assign(gene_id=["ENSG1.4", "ENSG2.1", "ENSG3.9"]))
    table = rv.get.table(mdata, "link_modalities", modality="peaks").set_index("group")
    assert table.loc["x", "n_genes":].tolist() == pytest.approx([1, 2, 2, 0.8, 2.5, 6 / 45, 12 / 45, 0])
    assert table.loc["y", "n_genes":"pval"].tolist() == pytest.approx([2, 3, 2, 1.8, 2 / 1.8, 80 / 120])
    pairs = rv.get.table(mdata, "link_modalities_pairs", modality="genes")
    assert pairs.iloc[:, 1:].to_numpy().tolist() == [
        ["y", c, PEAKS[8], -999_951, 1, 2],
        ["y", c, PEAKS[9], 999_949, 1, 3],
        ["x", a, PEAKS[0], -9851, 1, 1],
        ["x", a, PEAKS[1], 949, 1, 2],
    ]
    with pytest.raises(ValueError, match="needs a MuData"):
        rv.tl.link_modalities(atac, GENES)


def test_the_simulated_truth_is_found(paired, tmp_path):
    genes = paired["rna"].var
    rv.tl.enrich_regions(paired, genes.groupby("marker_of", observed=True).groups, genes)
    rv.tl.link_modalities(paired, genes)
    paired = saved_and_read(paired, tmp_path / "a.h5mu")
    found = rv.get.table(paired, "enrich_regions", modality="atac").query("pval_adj < 1e-4")
    assert found["term"].tolist() == found["group"].tolist() == list(paired.obs["cell_type"].cat.categories)
    linked = rv.get.table(paired, "link_modalities", modality="atac")
    assert linked.eval("pval_adj < 1e-4 and fold > 4 * mismatched_fold").all()


def test_peaks_are_named_after_protein_coding_genes(with_sets):
    adata = with_sets(["1:10000-10100", "2:0-100"], {"x": [], "y": []})
    genes = pd.concat([GENES, GENES[:1].assign(chrom="chr2").set_axis(["D"])])
    assert run_annotate_peaks(adata, genes) == [["A", 0], ["D", -9901]]
    genes["gene_type"] = ["lncRNA", "protein_coding", "protein_coding", "miRNA"]
    assert run_annotate_peaks(adata, genes) == [["B", 39_900], ["D", -9901]]


def test_another_assembly_gives_a_warning(with_sets, recwarn):
    rng = np.random.default_rng(0)
    starts = np.unique(rng.integers(100_000, 10**7, 4000))
    adata = with_sets([f"1:{start}-{start + 500}" for start in starts], {"x": [], "y": []})
    genes = pd.DataFrame({"chrom": "1", "start": starts[::4] + 250, "strand": "+"}).rename(index="g{}".format)
    run_annotate_peaks(adata, genes.assign(end=genes["start"] + 10**5))
    assert not recwarn
    with pytest.warns(UserWarning, match="different genome assemblies"):
        run_annotate_peaks(adata, genes.assign(start=genes["start"] + 60_000, end=genes["start"] + 10**5))
