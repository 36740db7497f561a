import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import resvae as rv
from resvae._genomics.peaks import parse_peaks
from resvae.io._files import replace_atomically
from resvae.io._workbook import generate_sheet_titles, write_workbook


@pytest.fixture
def hostile(with_sets):
    return with_sets(["@a", "@b", "@c"], {"=1+1": ["@b", "@a"], "-1": ["@c"], "é/β\tcell": ["@a"], "none": []})


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.CSV", ","), ("a.csv.gz", ",")])
def test_table_reads_back(paired, tmp_path, name, separator):
    rv.io.write_table(paired, tmp_path / name)
    read = pd.read_csv(tmp_path / name, sep=separator)
    pd.testing.assert_frame_equal(read, rv.get.features(paired), check_dtype=False, atol=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_formulas_stay_text(hostile, tmp_path):
    rv.io.write_table(hostile, tmp_path / "a.csv", selected=False)
    read = pd.read_csv(tmp_path / "a.csv")
    assert set(read["group"]) == {"'=1+1", "-1", "é/β\tcell", "none"}
    assert read["feature"].str.startswith("'@").all()


def test_a_workbook_has_a_sheet_for_each_label(with_sets, tmp_path):
    names = ["SEPT7", "MARCH1", "=1+1", "#N/A", "2310009E13", "007"]
    adata = with_sets(names, {"CD4/CD8 [T]": names, "b": names[1:2], "B": names[:1], "none": []})
    rv.io.write_table(adata, tmp_path / "a.XLSX")
    workbook = openpyxl.load_workbook(tmp_path / "a.XLSX")
    assert workbook.sheetnames == ["CD4_CD8 _T_", "b", "B (2)", "none", "About the columns"]
    cells = workbook.worksheets[0]["C"][1:]
    assert [(cell.value, cell.data_type, cell.number_format) for cell in cells] == [(name, "s", "@") for name in names]
    assert [sheet.max_row for sheet in workbook.worksheets[:-1]] == [7, 2, 2, 1]


def test_a_workbook_reads_back(paired, tmp_path):
    rv.io.write_table(paired, tmp_path / "a.xlsx", group="type1")
    read = pd.read_excel(tmp_path / "a.xlsx", "type1")
    pd.testing.assert_frame_equal(read, rv.get.features(paired, "type1"), check_dtype=False, atol=1e-6)
    rv.tl.annotate_peaks(paired, paired["rna"].var)
    rv.tl.enrich(paired, {"set": paired["rna"].var_names[:50]})
    for name, sheets in [("annotate_peaks", ["annotate_peaks"]), ("enrich", ["type0", "type1", "type2", "type3"])]:
        rv.io.write_table(paired, tmp_path / "a.xlsx", name=name)
        assert list(pd.read_excel(tmp_path / "a.xlsx", None)) == sheets


def test_a_workbook_loses_nothing(tmp_path):
    table = pd.DataFrame({"fold": [np.inf, -np.inf, np.nan, 1e-300], "text": ["a\x07b", "b", "c", "d"]})
    write_workbook(tmp_path / "a.xlsx", [("a", table)])
    np.testing.assert_array_equal(pd.read_excel(tmp_path / "a.xlsx")["fold"], table["fold"])
    for large in (table.assign(text="x" * 40_000), pd.DataFrame({"a": np.zeros(2**20)})):
        with pytest.raises(ValueError, match="does not fit a sheet"):
            write_workbook(tmp_path / "a.xlsx", [("a", large)])


@given(st.lists(st.sampled_from(["History", "x" * 40, "X" * 31, "''"]) | st.text("aA'/:*?[]\\ (2)é\n", max_size=35)))
def test_sheet_titles_are_valid_and_distinct(names):
    titles = list(generate_sheet_titles(names))
    assert len({title.lower() for title in titles} - {"history"}) == len(names)
    for title in titles:
        assert 0 < len(title) <= 31
        assert not set(title) & set("/:*?[]\\\n")
        assert title == title.strip("'")


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        *(("table", name) for name in ("a.xls", "a.parquet", "a.tsv.zip", "a.xlsx.gz")),
        ("gmt", "a.xlsx"),
        ("bed", "a.csv"),
    ],
)
def test_an_unknown_suffix_is_refused(hostile, tmp_path, writer, name):
    with pytest.raises(ValueError, match="End "):
        getattr(rv.io, f"write_{writer}")(hostile, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_bed_names_are_unique_and_the_background_is_the_modelled_peaks(with_sets, tmp_path):
    peaks = ["1:30-40", "1:10-20", "1:50-60", "1:70-80"]
    adata = with_sets(peaks, {"T cell": peaks[:2], "T_cell": peaks[:1]}, undetected=peaks[3:])
    rv.io.write_bed(adata, tmp_path / "a.bed", background=tmp_path / "all.bed")
    assert pd.read_table(tmp_path / "a.bed", header=None)[3].tolist() == ["T_cell_2", "T_cell_1", "T_cell-1_1"]
    assert pd.read_table(tmp_path / "all.bed", header=None)[3].tolist() == sorted(peaks[:3])
    with pytest.raises(ValueError, match="file of its own"):
        rv.io.write_bed(adata, tmp_path / "a.bed", background=tmp_path / "a.bed")


def test_gmt_has_a_line_for_each_label(hostile, tmp_path):
    rv.io.write_gmt(hostile, tmp_path / "a.gmt")
    lines = [line.split("\t") for line in (tmp_path / "a.gmt").read_text("utf-8").splitlines()]
    assert [line[0] for line in lines] == ["=1+1", "-1", "é/β cell"]
    assert [line[2:] for line in lines] == [["@b", "@a"], ["@c"], ["@a"]]


def test_bed_holds_the_selected_peaks(paired, tmp_path):
    rv.io.write_bed(paired, tmp_path / "a.bed.gz")
    rows = [line.split("\t") for line in gzip.decompress((tmp_path / "a.bed.gz").read_bytes()).decode().splitlines()]
    found = rv.get.features(paired, modality="atac")
    assert len(found) > 20
    assert {(f"{chrom}:{start}-{end}", name, int(score)) for chrom, start, end, name, score, _ in rows} == {
        (row.feature, f"{row.group}_{row.rank}", round(1000 * row.confidence)) for row in found.itertuples()
    }
    assert rows == sorted(rows, key=lambda row: (row[0], int(row[1])))


def test_bed_of_genes_is_refused(paired, tmp_path):
    with pytest.raises(ValueError, match="not named as peaks"):
        rv.io.write_bed(paired, tmp_path / "a.bed", modality="rna")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(TypeError), replace_atomically(tmp_path / "a") as file:
        file.writelines(["new", None])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match="Create it"), replace_atomically(tmp_path / "no" / "a"):
        pass


def test_the_simulation_is_seeded_and_holds_its_truth(paired):
    again = rv.datasets.multiome(n_genes=200, n_markers=10)
    assert (again["atac"].X != paired["atac"].X).nnz == 0
    peaks = paired["atac"].var.dropna()
    genes = paired["rna"].var.loc[peaks["gene"]]
    assert list(genes["marker_of"]) == list(peaks["marker_of"])
    tss = np.where(genes["strand"] == "+", genes["start"], genes["end"] - 1)
    assert np.abs(parse_peaks(peaks.index)["start"] - tss).max() < 8000
    found = rv.get.features(paired, modality="atac")
    assert np.mean(paired["atac"].var["marker_of"][found["feature"]].to_numpy() == found["group"].to_numpy()) > 0.9


def test_a_stored_table_is_found_and_filtered(paired, tmp_path):
    rv.tl.enrich(paired, {"=cmd": paired["rna"].var_names[:50]})
    rv.io.write_table(paired, tmp_path / "a.tsv", name="enrich", group="type1")
    assert pd.read_table(tmp_path / "a.tsv")[["group", "term"]].to_numpy().tolist() == [["type1", "'=cmd"]]
    with pytest.raises(ValueError, match="as it is"):
        rv.io.write_table(paired, tmp_path / "a.tsv", name="enrich", direction="down")
