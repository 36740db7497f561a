import gzip
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resvae._cli.label_columns import parse_batches, parse_labels, parse_memberships
from resvae._cli.label_file import read_label_table
from resvae.io._text_table import write_text_table

CELLS = pd.Index(["AAAC-1", "AAAG-1", "AACT-1", "AAGG-1"])
CLEAN = "Barcode,Cluster\nAAAC-1,B\nAAAG-1,naïve T\nAACT-1,B\n"


def read_text(tmp_path, text, expected_columns=("Cluster",), encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_label_table(tmp_path / "labels.csv", CELLS, list(expected_columns), "Cluster")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("ï", "i\u0308"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        "Clusters, second try\n,\n" + CLEAN.replace("\nAACT", "\n\n,\nAACT"),
        CLEAN.replace("Barcode,Cluster", "BARCODE,cluster"),
        CLEAN.replace("Cluster\n", "Cluster\nTTTT-1,B\n") + "AAAC-1,B\nAAGG-1,NA\n",
        "#" + CLEAN,
        "# Seurat, version 5\n" + CLEAN.partition("\n")[2] + "#AAGG-1,NK\n",
        CLEAN.partition("\n")[2],
        "Cluster,Barcode\nB,AACT-1\nnaïve T,AAAG-1\nB,AAAC-1\n",
        '"","Cluster"\n"AAAC-1","B"\n"AAAG-1","naïve T"\n"AACT-1","B"\n',
        '"","cell","Cluster"\n"1","AAAC-1","B"\n"2","AAAG-1","naïve T"\n"3","AACT-1","B"\n',
        '"Cluster"\n"AAAC-1" "B"\n"AAAG-1" "naïve T"\n"AACT-1" "B"\n',
    ],
)
def test_file_variants_give_the_same_labels(tmp_path, text):
    assert read_text(tmp_path, text).fillna("none").to_dict("list") == {"Cluster": ["B", "naïve T", "B", "none"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-1", ""), r"file has 'AAAC'.*input has 'AAAC-1'"),
        (CLEAN.replace("G-1", "G-2").replace("T-1", "T-2"), "Under half"),
        (CLEAN + "AAAC-1,NK\n", "different labels for 'AAAC-1'"),
        (CLEAN + "AAGG-1,T, naive\n", "Line 5"),
        ("AAAC-1\nAAAG-1\n", "at least one of labels"),
        ("", "needs a column"),
    ],
)
def test_errors_name_their_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, text)


def test_other_encodings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="CSV UTF-8"):
        read_text(tmp_path, CLEAN, encoding="utf-16")


def test_memberships_with_decimal_commas_and_percentages(tmp_path):
    table = read_text(tmp_path, "cell;Ery;Mk\nAAAC-1;0,25;0,75\nAAAG-1;10%;90 %\nAACT-1;1;0\n", expected_columns=())
    assert parse_memberships(Path(), table).to_dict("list") == {"Ery": [0.25, 0.1, 1, 0], "Mk": [0.75, 0.9, 0, 0]}
    for text in ("cell,a,b\nAAAC-1,1,2\nAAAG-1,3,1\n", "cell,a,b\nAAAC-1,B,0.2\nAAAG-1,T,1\n"):
        with pytest.raises(ValueError, match="--groupby"):
            parse_memberships(Path(), read_text(tmp_path, text, expected_columns=()))


def test_labels_sort_naturally_and_near_duplicates_are_refused():
    assert list(parse_labels(pd.Series(["Cluster 10", "Cluster 2", None])).categories) == ["Cluster 2", "Cluster 10"]
    with pytest.raises(ValueError, match="only in case"):
        parse_labels(pd.Series(["NK", "nk"]))


@given(
    st.lists(st.text('ab#,;\t"é ', min_size=1, max_size=6).map(lambda text: f"x{text}y"), min_size=4, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_labels_survive_a_round_trip(tmp_path_factory, labels, separator):
    text = pd.DataFrame({"Cluster": labels}, CELLS).to_csv(sep=separator)
    single_spaced = [" ".join(label.split()) for label in labels]
    assert read_text(tmp_path_factory.mktemp("labels"), text)["Cluster"].tolist() == single_spaced


def test_only_the_missing_values_of_r_pandas_and_excel_are_missing(tmp_path, caplog):
    def read_labels(fields):
        rows = map("{},{}\n".format, CELLS, fields.split())
        return read_text(tmp_path, "cell,Cluster\n" + "".join(rows))["Cluster"].fillna("-").tolist()

    assert read_labels("Null None NULL Na") == ["Null", "None", "NULL", "Na"]
    assert read_labels("B #N/A nan <NA>") == ["B", "-", "-", "-"]
    assert read_labels("""NA "NA" '+LPS 'quoted'""") == ["-", "NA", "+LPS", "'quoted'"]
    assert 'To make NA a label, write "NA"' in caplog.text


@given(
    st.lists(
        st.none()
        | st.sampled_from(["NA", "nan", "Null", "Aa", "aa", "007"])
        | st.text("a'+-=@#,;\t\"\n 1", min_size=1),
        min_size=4,
        max_size=4,
    ),
    st.sampled_from(["labels.csv", "labels.tsv.gz"]),
)
def test_predicted_labels_are_read_back_unchanged(tmp_path_factory, labels, name):
    path = tmp_path_factory.mktemp("labels") / name
    columns = {"barcode": CELLS, "predicted": pd.Series(labels, dtype=object), "predicted_confidence": 0.5}
    write_text_table(pd.DataFrame(columns), path)
    actual = parse_labels(read_label_table(path, CELLS, ["predicted"], "label")["predicted"])
    assert [None if pd.isna(label) else label for label in actual] == labels


def test_a_cell_that_the_input_lacks_is_not_a_header(tmp_path):
    assert list(read_text(tmp_path, "cell,Ery,Mk\nstray,0.25,0.75\nAAAC-1,0.1,0.9\n", expected_columns=())) == [
        "Ery",
        "Mk",
    ]
    assert list(read_text(tmp_path, "cell,type\nstray,B\nAAAC-1,B\n", expected_columns=())) == ["type"]
    assert list(read_text(tmp_path, ",0,1\nAAAC-1,0,1\nAAAG-1,1,0\n", expected_columns=())) == ["0", "1"]


def test_gzipped_files(tmp_path):
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert read_label_table(tmp_path / "labels.csv.gz", CELLS, [], "label").equals(read_text(tmp_path, CLEAN))
    (tmp_path / "labels.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-9])
    with pytest.raises(ValueError, match="only if it is gzipped"):
        read_label_table(tmp_path / "labels.csv.gz", CELLS, [], "label")


@pytest.mark.parametrize("header", ["Cluster,Barcode", "#Cluster,Barcode"])
def test_a_label_may_start_with_a_hash(tmp_path, header):
    table = read_text(
        tmp_path, f"# a comment\n{header}\n#1,AAAC-1\n#1,AAAG-1\n# 2,AACT-1\nB,AAGG-1\n", expected_columns=()
    )
    assert table.to_dict("list") == {header.split(",")[0]: ["#1", "#1", "# 2", "B"]}


def build_table(**columns):
    return pd.DataFrame({name: text.split() for name, text in columns.items()}, dtype=object)


@pytest.mark.parametrize(
    "table",
    [
        build_table(counts="2419 4903 3147", mito="3.02 3.79 0.89", cluster="0 3 0"),
        build_table(UMAP_1="-0.5 0.2 0.9", UMAP_2="0.1 0.3 -0.2"),
        build_table(coarse="1 50 2", fine="3 50 7"),
        build_table(age="34.5 60.1 71.0", weight="70.2 81.5 66.0"),
        build_table(**{"percent.mito": "0.03 0.01 0.02", "seurat_clusters": "0 1 0"}),
    ],
)
def test_numeric_metadata_are_no_memberships(table):
    with pytest.raises(ValueError, match=r"--groupby.*--memberships"):
        parse_memberships(Path(), table)


def test_memberships_are_proportions_or_percentages_or_declared():
    assert parse_memberships(Path(), build_table(a="0.9 1", b="0.8 0"))["b"].tolist() == [0.8, 0]
    assert parse_memberships(Path(), build_table(a="33 10.5", b="66 89.5"))["b"].tolist() == [66, 89.5]
    assert parse_memberships(Path(), build_table(a="3.5 0", b="1 7"), declared=True)["b"].tolist() == [1, 7]


def test_decimal_batches_are_a_covariate_and_integers_are_labels():
    assert parse_batches(pd.Series(["0,5", "2", None, "1e-2"])).fillna(-1).tolist() == [0.5, 2, -1, 0.01]
    assert list(parse_batches(pd.Series(["10", "2", "02"])).categories) == ["2", "02", "10"]
    assert parse_batches(pd.Series(["34.0", "51.0"])).tolist() == [34, 51]
    assert list(parse_batches(pd.Series(["run.1", "run.2"])).categories) == ["run.1", "run.2"]
    for values, message in [(["950", "1,234"], "decimals or thousands"), (["0.5", "1.5", "?"], r"also has '\?'")]:
        with pytest.raises(ValueError, match=message):
            parse_batches(pd.Series(values))
