import anndata as ad
import numpy as np
import pandas as pd
import pytest

from resvae._data.matrix import choose_matrix

SYMBOLS = [f"GENE{index}" for index in range(60)]
IDENTIFIERS = [f"ENSG{index:011d}" for index in range(60)]


def build_adata(names, **columns):
    counts = np.random.default_rng(0).poisson(2, (30, len(names))).astype(np.float32)
    return ad.AnnData(counts, var=pd.DataFrame(columns, index=names))


@pytest.mark.parametrize("column", ["feature_name", "gene_symbols", "Symbol", "gene_name", "hgnc_symbol"])
def test_symbols_are_found_under_conventional_names(column):
    adata = build_adata(IDENTIFIERS, **{column: pd.Categorical([None, "", *SYMBOLS[2:]])})
    matrix = choose_matrix(adata, mask_var=np.arange(60) < 4)
    assert matrix.features.tolist() == IDENTIFIERS[:4]
    assert matrix.symbols.tolist() == IDENTIFIERS[:2] + SYMBOLS[2:4]
    assert choose_matrix(adata, gene_symbols=None).symbols is None


@pytest.mark.parametrize(
    ("names", "column"),
    [(SYMBOLS, SYMBOLS), (SYMBOLS, IDENTIFIERS), ([f"chr1:{i}00-{i}50" for i in range(1, 61)], SYMBOLS)],
)
def test_symbols_and_peaks_get_no_symbols(names, column):
    assert choose_matrix(build_adata(names, gene_name=column)).symbols is None


def test_gene_symbols_names_any_column():
    adata = build_adata(IDENTIFIERS, alias=SYMBOLS)
    assert choose_matrix(adata).symbols is None
    assert choose_matrix(adata, gene_symbols="alias").symbols.tolist() == SYMBOLS
    with pytest.raises(ValueError, match="Did you mean 'alias'"):
        choose_matrix(adata, gene_symbols="aliases")


@pytest.mark.parametrize(
    ("raw_columns", "names", "columns"),
    [
        ({"feature_name": SYMBOLS}, SYMBOLS, {}),
        ({}, IDENTIFIERS, {"feature_name": SYMBOLS}),
        ({}, SYMBOLS, {"gene_ids": IDENTIFIERS}),
    ],
)
def test_raw_is_matched_to_renamed_and_reordered_features(raw_columns, names, columns):
    adata = build_adata(names, keep=np.arange(60) < 5, **columns)
    adata.raw = build_adata(IDENTIFIERS, **raw_columns)
    matrix = choose_matrix(adata[:, 39::-1].copy(), use_raw=True, mask_var="keep")
    assert (matrix.features.tolist(), matrix.symbols.tolist()) == (IDENTIFIERS[:5], SYMBOLS[:5])


def test_repeated_names_in_raw_get_a_remedy_for_raw():
    adata = build_adata(SYMBOLS)
    with pytest.warns(UserWarning, match="not unique"):
        adata.raw = build_adata([SYMBOLS[1], *SYMBOLS[1:]])
    with pytest.raises(ValueError, match=r"raw\.var_names_make_unique"):
        choose_matrix(adata, use_raw=True)


def test_feature_types_are_libraries_and_biotypes_are_not():
    types = np.repeat(["Gene Expression", "Antibody Capture"], [50, 10])
    assert choose_matrix(build_adata(SYMBOLS, feature_types=types)).libraries.tolist() == [0] * 50 + [1] * 10
    biotypes = np.repeat(["protein_coding", "lncRNA"], [50, 10])
    assert choose_matrix(build_adata(SYMBOLS, feature_type=biotypes)).libraries is None
