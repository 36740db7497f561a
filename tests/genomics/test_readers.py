import gzip

import numpy as np
import pandas as pd
import pytest
from bioframe import SCHEMAS
from helpers import shared
from hypothesis import given
from hypothesis import strategies as st

from resvae._genomics.gene_sets import read_gene_sets
from resvae._genomics.intervals import read_intervals
from resvae._genomics.motifs import find_motif_genes, read_motifs, resolve_motif_name
from resvae._genomics.peaks import has_peak_names, parse_peaks

GMT = "first set\tabout\tA\tB\tC\nsecond\t\tB\tD\n"
BED = "chr1\t0\t200\tA\t0\t+\nchr2\t300\t400\tB\t0\t-\n"
GTF = (
    'chr1\tx\tgene\t1\t200\t.\t+\t.\tgene_id "G1.2"; gene_name "A";\n'
    'chr1\tx\texon\t50\t60\t.\t+\t.\tgene_id "G1.2"; gene_name "A";\n'
    'chr2\tx\tgene\t301\t400\t.\t-\t.\tgene_id "G2.1"; gene_name "B";\n'
)
JASPAR = ">MA1.1\tFOO\nA [ 20 0 5 ]\nC [ 0 20 5 ]\nG [ 0 0 10 ]\nT [ 0 0 0 ]\n"
MEME = (
    "MEME version 4\n\nALPHABET= ACGT\n\nMOTIF MA1.1 FOO\nletter-probability matrix: alength= 4 w= 3 nsites= 20\n"
    " 1 0 0 0\n 0 1 0 0\n 0.25 0.25 0.5 0\nURL none\n"
)
GENES = [["chr1", 0, 200, 1, "A"], ["chr2", 300, 400, -1, "B"]]
FILE_VARIANTS = {
    "clean": lambda text: text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "comments": lambda text: "# made by hand\n" + text + "#end",
    "trailing tabs": lambda text: text.replace("\n", "\t\t\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\t\t\n\n"),
    "no last line end": str.rstrip,
}


def genes(source):
    return read_intervals(source).iloc[:, :5].to_numpy().tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("saved", FILE_VARIANTS)
def test_files_as_people_save_them(write, saved, suffix):
    def file(name, text):
        content = FILE_VARIANTS[saved](text).encode()
        return write(name + suffix, gzip.compress(content) if suffix else content)

    assert read_gene_sets(file("a.gmt", GMT)) == {"first set": ["A", "B", "C"], "second": ["B", "D"]}
    assert genes(file("a.bed", BED)) == genes(file("a.gtf", GTF)) == GENES
    for text in (JASPAR, MEME):
        counts = read_motifs(file("motifs.txt", text))["MA1.1 FOO"] * 20.8 - 0.2
        np.testing.assert_allclose(counts, [[20, 0, 5], [0, 20, 5], [0, 0, 10], [0, 0, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.bed", 'browser position chr1:1-2\ntrack name="x y"\n' + BED),
        ("a.bed", "chrom\tstart\tend\tname\tscore\tstrand\n" + BED),
        ("a.bed", "Exported genes\t\t\t\t\t\n" + BED),
        ("a.bed", BED.replace("\t", " ")),
        ("a.bed", BED.replace("300", "3e+02")),
        ("a.gtf", GTF.replace(" ", "\xa0")),
        ("a.GTF", "track name=x\n" + GTF),
        ("a.gtf", GTF.replace("\tgene\t", "\ttranscript\t")),
        ("a.gtf", GTF.replace("\tgene\t", "\texon\t")),
        ("a.gtf", GTF.replace('"', '""').replace("\tgene_id", '\t"gene_id').replace("\n", '"\n')),
        (
            "a.gff3",
            "chr1\tx\tgene\t1\t200\t.\t+\t.\tID=1;Name=A\nchr2\tx\tncRNA_gene\t301\t400\t.\t-\t.\tID=2;Name=B\n",
        ),
    ],
)
def test_dialects_of_annotation(write, name, text):
    assert genes(write(name, text)) == GENES


def test_tables_of_genes():
    table = pd.DataFrame({"Chromosome": ["chr1", "chr2", None], "Start": [0, 300, None], "End": [200, 400, None]})
    assert genes(table.assign(Strand=[1, -1, None]).set_axis(["A", "B", "C"])) == GENES
    assert genes(table.assign(strand=pd.Categorical(list("+-+")), gene_name=list("ABC")).convert_dtypes()) == GENES
    with pytest.raises(ValueError, match="needs the columns"):
        genes(table.drop(columns="End"))
    with pytest.raises(ValueError, match="not below it"):
        genes(table.assign(End=100))


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_gene_sets, "a.gmt", GMT.replace("\t", ","), "Line 1 of a.gmt.*separated by tabs"),
        (read_gene_sets, "a.gmt", "", "holds no genes"),
        (read_gene_sets, "a.gmt", GMT.encode("utf-16"), "Save it as UTF-8"),
        (read_gene_sets, "a.gmt", gzip.compress(GMT.encode(), mtime=0), "gzipped"),
        (read_gene_sets, "a.gmt.gz", gzip.compress(GMT.encode(), mtime=0)[:-12], "cannot be read"),
        (read_intervals, "a.bed", BED.replace("300", "500"), "Line 2 of a.bed"),
        (read_intervals, "a.bed", GTF, "must be named .gtf"),
        (read_intervals, "a.gtf", BED, "nine fields"),
        (read_intervals, "a.gtf", GTF.replace("\t1\t", "\t0\t"), "1-based"),
        (read_intervals, "a.gtf", "# nothing", "holds no genes"),
        (read_motifs, "a", JASPAR.replace("0 20 5", "0 20"), "another shape"),
        (read_motifs, "a", JASPAR.replace("20", "2,5"), "Line 2"),
        (read_motifs, "a", JASPAR.replace("20", "-2"), "counts or probabilities"),
        (read_motifs, "a", JASPAR * 2, "unique name"),
        (read_motifs, "a", MEME.replace("w= 3", "w= 4"), "another shape"),
        (read_motifs, "a", MEME.replace("w= 3", "").replace("0 1 0 0", "0 1 0"), "another shape"),
        (read_motifs, "a", JASPAR[: JASPAR.index("T [")], "another shape"),
        (read_intervals, "a.bed", BED.replace("B", '"B'), "Line 2.*quote"),
        (read_intervals, "a.bed", BED.replace("300", "3.5"), "Line 2"),
        (read_intervals, "a.bed", BED.replace("400", "400.000"), "Line 2"),
        (read_intervals, "a.bed", BED.replace("400", "4.12E+08"), "Line 2"),
        (read_motifs, "a", GMT, "no motifs"),
    ],
)
def test_broken_files_name_the_cause(write, read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(write(name, content))


def test_gmt_with_weights_and_repeats(write):
    with pytest.warns(UserWarning, match="merged: 'a'"):
        assert read_gene_sets(write("a.gmt", "a\t\tX,1.0\tY\na\t\tY\tZ\n")) == {"a": ["X", "Y", "Z"]}
    with pytest.raises(FileNotFoundError, match="no file"):
        read_gene_sets("absent.gmt")


@pytest.mark.parametrize("weight", ["1.0", "1", "-0.25", "+2", "1e-05", "-3.1E+2", " 0.5", ".5"])
def test_weights_are_no_part_of_a_name(write, weight):
    genes = [f"X,{weight}", f"AB1,2,{weight}"]
    gmt = write("a.gmt", "\t".join(["a", "", *genes]))
    assert read_gene_sets(gmt) == read_gene_sets({"a": genes}) == {"a": ["X", "AB1,2"]}
    assert read_gene_sets({"a": ["X", "AB1,2"]}) == {"a": ["X", "AB1,2"]}


@pytest.mark.parametrize(
    "rows",
    [
        "20 0 5\n0 20 5\n0 0 10\n0 0 0",
        "a|20 0 5\nc|0 20 5\ng|0 0 10\nt|0 0 0",
        "T 0 0 0\nG 0 0 10\nC 0 20 5\nA 20 0 5",
    ],
)
def test_dialects_of_jaspar(write, rows):
    expected = read_motifs(write("a", JASPAR))["MA1.1 FOO"]
    np.testing.assert_array_equal(read_motifs(write("b", f">MA1.1 FOO (var 2)\n{rows}"))["MA1.1 FOO (var 2)"], expected)


@pytest.mark.parametrize(("stated", "n_sites"), [("", 20), ("nsites= 1", 20), ("w= 1 nsites= 3.0 E= 0", 3)])
def test_memes_probabilities_are_not_rounded(write, stated, n_sites):
    found = read_motifs(write("a", f"MOTIF m\nletter-probability matrix: {stated}\n0.11 0.22 0.33 0.34\n"))["m"]
    np.testing.assert_allclose(found.ravel() * (n_sites + 0.8) - 0.2, n_sites * np.array([0.11, 0.22, 0.33, 0.34]))


def test_a_motif_is_found_by_name_or_identifier():
    motifs = dict.fromkeys(["MA1.1 Foo", "MA1.2 Foo", "MA2.1 Bar"])
    assert resolve_motif_name(motifs, "BAR") == resolve_motif_name(motifs, "MA2.1") == "MA2.1 Bar"
    with pytest.raises(ValueError, match="ambiguous"):
        resolve_motif_name(motifs, "Foo")
    with pytest.raises(ValueError, match="Did you mean 'Bar'"):
        resolve_motif_name(motifs, "Barr")


@given(
    st.sampled_from(["chr1", "1", "chrUn_KI270742v1", "GL000194.1", "scaffold-12"]),
    st.integers(0, 10**9),
    st.integers(1, 10**4),
    st.sampled_from([":-", "--", "__"]),
)
def test_peak_names(chrom, start, width, marks):
    name = f"{chrom}{marks[0]}{start}{marks[1]}{start + width}"
    assert parse_peaks([name]).iloc[0].tolist() == [chrom, start, start + width]
    assert has_peak_names([name])
    assert not any(map(has_peak_names, ([], [name, "CD4"], ["KRTAP5-10-2"])))


def test_real_files():
    assert len(read_motifs(shared("data/ref/jaspar_from_muon.jaspar"))) == 746
    assert genes(shared("data/ref/genes_hg19.bed.gz"))[0] == ["chr1", 34610, 36081, -1, "FAM138A"]


@pytest.mark.parametrize("title", ["Exported sets", "Exported sets\t\t\t", "#name\tdescription\tgenes", "# a\tcomment"])
def test_gmt_titles_are_skipped_and_names_may_start_with_a_hash(write, title):
    path = write("a.gmt", f'{title}\n#1 hit\t\tA\tB\n# of cells\tabout\tC\n"#2"\t\tD\nTotal\t\t\n')
    assert read_gene_sets(path) == {"#1 hit": ["A", "B"], "# of cells": ["C"], "#2": ["D"]}


@pytest.mark.parametrize("consensus", ["GATA", "GATC", "CAT", "TGACTCA"])
def test_homer_motifs_of_any_width(write, consensus):
    by_position = np.where(np.array(list(consensus))[:, None] == np.array(list("ACGT")), 0.97, 0.01)
    rows = "".join("\t".join(map(str, row)) + "\n" for row in by_position)
    motifs = read_motifs(write("a.motif", f">{consensus}\tFoo(Zf)/K562-Foo-ChIP/Homer\t6.5\t-100\t0\n{rows}"))
    assert resolve_motif_name(motifs, "foo") == "Foo(Zf)/K562-Foo-ChIP/Homer"
    motifs |= read_motifs({"labelled": pd.DataFrame(by_position, columns=list("ACGT"))})
    if consensus != "GATC":  # its rows and columns all sum to 1, so only a header or labels can orient it
        motifs |= read_motifs(write("b.txt", f">plain header\n{rows}")) | read_motifs({"array": by_position})
    for matrix in motifs.values():
        assert "".join("ACGT"[base] for base in matrix.argmax(axis=0)) == consensus


@pytest.mark.parametrize("row", ["Total\t300\t600", "Grand total\t\t2", "Mean\t150\t300\t\t0", "Summe\t300\t600\t\t0"])
def test_a_summary_row_is_no_interval(write, row):
    path = write("a.bed", BED + row)
    assert genes(path) == genes(pd.read_table(path, names=SCHEMAS["bed6"])) == GENES


def test_a_gtf_table_has_the_coordinates_of_its_file(write):
    table = pd.read_table(write("a.gtf", GTF), names=SCHEMAS["gtf"])
    parsed = table.drop(columns="attributes").assign(gene_name=list("AAB"))
    gene_rows = parsed.query("feature == 'gene'")
    genomic_ranges = gene_rows[["chrom", "start", "end", "strand", "gene_name"]].rename(columns={"chrom": "seqnames"})
    pyranges = (
        parsed.assign(start=parsed["start"] - 1).rename(columns=str.title).rename(columns={"Chrom": "Chromosome"})
    )
    for source in (table, table.iloc[[0, 2]], parsed, gene_rows, genomic_ranges, pyranges):
        assert genes(source) == GENES


def test_motif_names_give_their_genes():
    symbols = pd.Index(["Fos", "Jun", "Gata1", "Myb", "a", "Nkx2-1", "Su(H)", "Sox17"])
    expected = {
        "MA0099.3 FOS::JUN(var.2)": ["Fos", "Jun"],
        "GATA1_HUMAN.H11MO.0.A": ["Gata1"],
        "ENSG00000102145_LINE2073_GATA1_D": ["Gata1"],
        "Oct4:Sox17(POU,Homeobox,HMG)/F9-Jun-ChIP-Seq/Homer": ["Sox17"],
        "AMYB(Myb)/Testes": [],
        "Nkx2.1(Homeobox)/Lung": ["Nkx2-1"],
        "MA0085.1 Su(H)": ["Su(H)"],
    }
    pairs = find_motif_genes(expected, symbols)
    found = [symbols[pairs["gene"][pairs["motif"] == index]].tolist() for index in range(len(expected))]
    assert found == list(expected.values())
