"""Which rows of a GTF, a GFF3 or a table place a gene, and what they name it."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resvae._genomics import text
from resvae._genomics.intervals import read_intervals


def lines(*rows):
    return "".join(f"1\tx\t{kind}\t{start}\t{end}\t.\t+\t.\t{attributes}\n" for kind, start, end, attributes in rows)


def read_spans(source):
    return sorted(read_intervals(source)[["name", "start", "end"]].to_numpy().tolist())


@pytest.mark.parametrize(
    ("attributes", "name"),
    [
        ('gene_id "G"; gene_name "AB3;1";', "AB3;1"),
        ('gene_id "G"; gene_name "100%3B #1=a";', "100%3B #1=a"),
        ('gene_id "G"; gene_name ""; gene "NA";', "NA"),
        ('gene_id "G"; havana_gene "H"; ref_gene_name "R"; gene_type "t";', "G"),
        ('gene_id "G"; description "a gene of note"; gene_name "A";', "A"),
        ('gene_id "G"; product "the gene that binds";', "G"),
        ("gene_id G; gene_name A;", "A"),
        ('gene_id "G"; gene_symbol "Su(H)"; transcript_symbol "Su(H)-RA";', "Su(H)"),
        ("ID=G;Name=G;locus=unc-22", "unc-22"),
        ("ID=G;Name=AB3%3B1%2C%20b%25", "AB3;1, b%"),
        ("ID=G;Name=AB3;1;biotype=x", "AB3;1"),
        ("ID=G;Name=A b;Note=the gene of note", "A b"),
        ("ID=G; Name=A", "A"),
    ],
)
def test_names(write, attributes, name):
    found = read_intervals(write("a.gff", lines(("gene", 1, 9, attributes))))
    assert found[["name", "id"]].to_numpy().tolist() == [[name, "G"]]


def test_a_gff3_of_transcripts_with_its_sequence(write):
    rows = lines(
        ("exon", 800, 900, "ID=e2;Name=e2;Parent=t1,t2"),
        ("mRNA", 101, 900, "ID=t1;Name=A"),
        ("lnc_RNA", 201, 900, "ID=t2;Name=B"),
        ("exon", 2001, 2100, "ID=e3;Name=e3;Parent=t3"),
        ("exon", 2801, 2900, "ID=e4;Name=e4;Parent=t3"),
    )
    assert read_spans(write("a.gff3", rows + "##FASTA\n>1\nACGT\n")) == [
        ["A", 100, 900],
        ["B", 200, 900],
        ["t3", 2000, 2900],
    ]


def test_exons_belong_to_their_gene_through_their_transcript(write):
    rows = lines(
        ("gene", 1, 900, "ID=g;gene_id=G;Name=A"),
        ("primary_transcript", 1, 900, "ID=t;Parent=g;gene_id=G"),
        ("miRNA", 500, 900, "ID=m;Parent=t"),
        ("exon", 500, 900, "Parent=m"),
        ("exon", 1, 900, "Parent=t"),
    )
    assert read_spans(write("a.gff3", rows)) == [["A", 0, 900]]


@settings(max_examples=15, deadline=None)
@given(
    st.lists(st.sampled_from(["gene", "transcript", "exon"]), min_size=1, max_size=4),
    st.sampled_from(["gtf", "gff3", "bed", "table"]),
    st.randoms(),
)
def test_each_gene_gives_one_span_whichever_rows_it_has(outermost, form, random):
    rows, expected = [], []
    for number, kind in enumerate(outermost):
        start, gene = 1000 * number, f"g{number}"
        model = [("gene", 0, 900), ("transcript", 0, 900), ("exon", 0, 100), ("exon", 500, 900), ("CDS", 50, 99)]
        model = model[[row[0] for row in model].index(kind) :]
        rows += [(feature, start + first, start + last, gene) for feature, first, last in model]
        expected.append([gene, start, start + 900])
    random.shuffle(rows)
    if form == "table":
        table = pd.DataFrame(rows, columns=["Feature", "Start", "End", "gene_name"])
        assert read_spans(table.assign(Chromosome=1, Strand="+")) == expected
        return
    links = {"gene": "ID={0}", "transcript": "ID=t{0};Parent={0}"}
    content = ""
    for feature, start, end, gene in rows:
        attributes = (links.get(feature, "Parent=t{0}") + ";gene={0}" if form == "gff3" else 'gene_id "{0}";').format(
            gene
        )
        if form == "bed":
            content += f"1\t{start}\t{end}\t{gene}\t.\t+\tx\t{feature}\t.\t{attributes}\n"
        else:
            content += lines((feature, start + 1, end, attributes))
    with (
        tempfile.TemporaryDirectory() as data_directory,
        patch.object(text, "_LINES_PER_BATCH", random.choice([3, 100])),
    ):
        (path := Path(data_directory) / f"a.{form}").write_text(content)
        assert read_spans(path) == expected


def test_a_table_of_exons_gives_its_transcripts():
    table = pd.DataFrame({"chrom": "1", "start": [0, 500, 300, 500], "end": [100, 900, 400, 900], "strand": "-"})
    table = table.assign(transcript_id=list("aabb"), exon_number=[2, 1, 2, 1]).set_axis(list("AAAA"))
    assert read_spans(table) == [["A", 0, 900], ["A", 300, 900]]


def test_a_column_of_biotypes_drops_no_gene():
    table = pd.DataFrame({"chrom": "1", "start": 0, "end": 9, "type": ["protein_coding", "pseudogene"]}, list("AB"))
    assert read_spans(table) == [["A", 0, 9], ["B", 0, 9]]


@pytest.mark.parametrize(
    "records",
    [
        [("gene", 'gene_id "A"; gene_type "protein_coding";'), ("gene", 'gene_id "B"; gene_type "lncRNA";')],
        [("gene", 'gene_id "A"; gene_biotype "TR_C_gene";'), ("gene", 'gene_id "B"; gene_biotype "TR_V_pseudogene";')],
        [("gene", 'gene_id "A";'), ("exon", 'gene_id "A";'), ("CDS", 'gene_id "A";'), ("gene", 'gene_id "B";')],
        [
            ("exon", 'gene_id "A"; transcript_id "t";'),
            ("CDS", 'gene_id "A"; transcript_id "t";'),
            ("exon", 'gene_id "B";'),
        ],
        [("gene", "ID=g;gene_id=G;Name=A"), ("mRNA", "ID=t;Parent=g"), ("gene", "ID=B"), ("ncRNA", "ID=u;Parent=B")],
    ],
)
def test_protein_coding_genes_are_marked(write, records):
    table = read_intervals(write("a.gff", lines(*((kind, 1, 9, attributes) for kind, attributes in records))))
    assert table[["name", "is_coding"]].to_numpy().tolist() == [["A", True], ["B", False]]
