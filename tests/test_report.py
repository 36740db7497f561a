import base64
import csv
import gzip
import html
import io
import json
import re
import shutil
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import everything, run
from hypothesis import given
from hypothesis import strategies as st

import resvae as rv
from resvae._inference.selection import Selection
from resvae._inference.settings import RunSettings
from resvae._storage.member_weights import build_result_from_weights
from resvae._storage.results import write_results
from resvae._storage.tables import write_table
from resvae.io._report import tables

MARKUP = '</script><img src=x onerror="document.title=1">'
FORMULA = '=1+1, "β"'


def simulate_cells(rates, sizes, n_genes=200, **obs):
    """Poisson counts with a mean of 2, or as `rates` gives it for a label and a slice of genes."""
    labels = np.repeat(list(sizes), list(sizes.values()))
    means = np.full((len(labels), n_genes), 2.0)
    for label, genes, rate in rates:
        means[labels == label, genes] = rate
    adata = ad.AnnData(np.random.default_rng(0).poisson(means).astype(np.float32))
    adata.var_names = [f"gene{number}" for number in range(n_genes)]
    adata.obs = adata.obs.assign(cell_type=pd.Categorical(labels), **obs)
    return adata


class ParsedReport:
    """A report as a reader without JavaScript sees it, and the data of its tables."""

    def __init__(self, data, output_directory, **options):
        self.path = output_directory / "report.html"
        rv.io.report(data, self.path, **options)
        self.html = self.path.read_text(encoding="utf-8")
        self.text = self.strip_markup(self.html)
        self.labels = {
            self.strip_markup(re.search("<h4>.*</h4>", article)[0]): self.strip_markup(article)
            for article in re.findall("<article.*?</article>", self.html, re.DOTALL)
        }
        self.figures = re.findall("<figcaption><b>(.*?).</b>", self.html)
        self.headings = re.findall("<h2>(.*)</h2>", self.html)[:-2]
        packed = json.loads(gzip.decompress(base64.b64decode(re.search('id="data".*?>(.*?)<', self.html)[1])))
        self.tables = {table["name"]: table["values"] for table in packed["tables"]}

    @staticmethod
    def strip_markup(markup):
        return " ".join(html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<.*?>", " ", markup)).split())


def test_it_leads_with_the_findings_and_changes_nothing(fitted, tmp_path):
    fitted.obsm["X_umap"] = np.random.default_rng(0).normal(size=(fitted.n_obs, 2))
    slots = list(fitted.uns), list(fitted.obs)
    report = ParsedReport(fitted, tmp_path)
    assert (list(fitted.uns), list(fitted.obs)) == slots
    assert not plt.get_fignums()
    assert report.figures == ["The cells", "How the labels are related", "The best markers"]
    assert "There are no replicates: single cells were tested" in report.text
    for label, table in rv.get.features(fitted).groupby("group"):
        best = table.iloc[0]
        assert re.search(rf"{best.feature} [\d.]+-fold over {best.rival}", report.labels[label])
        assert report.tables[label]["feature"] == table["feature"].tolist()


def test_an_embedding_needs_its_labels(fitted, tmp_path):
    fitted.obsm["X_umap"] = np.ones((fitted.n_obs, 2))
    del fitted.obs["cell_type"]
    assert "The cells" not in ParsedReport(fitted, tmp_path).figures


def test_each_empty_set_has_its_reason(tmp_path):
    rates = [("slight", slice(10), 2.7), ("alike", slice(10, 20), 2.8), ("rival", slice(10, 20), 3.1)]
    sizes = {"slight": 1000, "alike": 1000, "rival": 1000, "plain": 1000, "rare": 12}
    labels = ParsedReport(run(simulate_cells(rates, sizes)), tmp_path).labels
    assert re.search(
        r"\d+ features are significantly higher, but mostly the decoded fold change is too small", labels["slight"]
    )
    assert "just as high in rival" in labels["alike"]
    assert "With only 12 cells" in labels["rare"]
    assert "With only" not in labels["plain"]
    assert "Nothing is selected" in labels["plain"]


def test_replicates_and_a_control(tmp_path):
    rates = [("treated", slice(5), 12), ("treated", slice(5, 10), 0.2)]
    adata = simulate_cells(rates, {"control": 120, "treated": 120, "mock": 120}, donor=["x", "y", "z"] * 120)
    report = ParsedReport(run(adata, sample_key="donor", reference="control"), tmp_path)
    assert "the replicates are 3 samples from the column donor" in report.text
    assert "no replicates" not in report.text
    assert list(report.labels) == ["mock", "treated"]
    assert "against control" in report.labels["treated"]
    assert set(report.tables["treated (lower)"]["feature"]) == set(adata.var_names[5:10])
    assert "With only 3 paired samples" in report.labels["mock"]


def test_too_few_replicates(tmp_path):
    adata = simulate_cells(
        [("a", slice(5), 12)], {"a": 6, "b": 60, "c": 120}, donor=np.repeat(list("wxyz"), [6, 60, 60, 60])
    )
    with pytest.warns(UserWarning, match="Too few"):
        run(adata, sample_key="donor", reference="b")
    assert "too few replicates in donor" in ParsedReport(adata, tmp_path).labels["a"]
    rv.tl.compare(adata, "a", "b")
    report = ParsedReport(adata, tmp_path, key="resvae_compare")
    assert "The comparison leaves out c (120 cells)." in report.text
    assert "there are too few, so nothing was tested" in report.text
    assert not report.figures


def test_within_gives_the_shared_response_and_each_level(tmp_path):
    adata = simulate_cells(
        [], {"B": 200, "T": 200, "NK": 200, "lone": 20}, condition=["ctrl", "stim"] * 300 + ["ctrl"] * 20
    )
    stimulated = (adata.obs["condition"] == "stim").to_numpy()
    adata.X[stimulated, :3] += 8
    adata.X[stimulated & (adata.obs["cell_type"] == "T"), 3] += 8
    report = ParsedReport(run(adata, "condition", within="cell_type", reference="ctrl"), tmp_path)
    assert set(report.labels) == {"stim", "stim in B", "stim in T", "stim in NK"}
    assert set(report.tables["stim (higher)"]["feature"]) == {"gene0", "gene1", "gene2"}
    assert "Specific here: gene3 Table" in report.labels["stim in T"]
    assert "Specific" not in report.labels["stim in B"]
    assert "to compare in lone" in report.text
    assert {"The response in stim, by cell_type", "Volcano plot of stim", "Volcano plot of stim in T"} < set(
        report.figures
    )
    assert "reaches that fold change in at least 75% of the levels of cell_type" in report.text
    assert set(report.tables["In all 3 levels: stim (higher)"]["feature"]) == {"gene0", "gene1", "gene2"}
    assert report.tables["Only in T: stim (higher)"]["feature"] == ["gene3"]
    overview = report.tables["In any level: stim (higher)"]
    assert (overview["n_levels_selected"], overview["is_shared"]) == ([3, 3, 3, 1], [1, 1, 1, 0])


def test_the_rule_follows_the_criteria(fitted, tmp_path):
    rv.tl.select(fitted, fdr=0.01, min_pct=0.3)
    assert re.search("at most 0.01, .* in at least 30% of the cells", ParsedReport(fitted, tmp_path).text)


def test_a_marker_that_few_members_select_is_marked(fitted, tmp_path):
    assert "members select it" not in ParsedReport(fitted, tmp_path).labels["type0"]
    fitted.uns["resvae"]["selection"]["votes"][0, :2] = [[0], [1]]
    labels = ParsedReport(fitted, tmp_path).labels
    assert labels["type0"].count("no member selects it") == 5
    assert "only 33% of the members select it" in labels["type1"]


def test_a_trend_is_described_per_unit(tmp_path):
    adata = simulate_cells([], {"a": 200}, dose=np.linspace(0, 4, 200))
    adata.X[:, 0] += np.round(3 * adata.obs["dose"])
    report = ParsedReport(run(adata, None, trend_key="dose"), tmp_path)
    assert "Fold changes are per unit of dose" in report.text
    assert report.tables["dose (higher)"]["feature"] == ["gene0"]


def test_doubtful_cells_are_listed(tmp_path):
    adata = simulate_cells([("a", slice(30), 9), ("b", slice(30, 60), 9)], {"a": 100, "b": 100})
    adata.obs.loc["0", "cell_type"] = "b"
    rv.tl.check_labels(run(adata))
    report = ParsedReport(adata, tmp_path)
    assert "How well each cell fits its label" in report.figures
    cells = report.tables["doubtful cells (label)"]
    assert (cells["cell"][0], cells["group"][0], cells["status"][0]) == ("0", "b", "mislabeled")
    del adata.obs["label_score"]
    assert ParsedReport(adata, tmp_path).tables["labels (label)"]["resembles"][1] == "a"


def test_links_and_transcription_factors_are_shown_once(tmp_path):
    mdata = run(rv.datasets.multiome(coupling=0.7, folder=tmp_path))
    rv.tl.link_peaks(mdata, mdata["rna"].var)
    rv.tl.score_motifs(mdata, motifs=tmp_path / "transcription_factors.jaspar", genome=tmp_path / "genome.fa")
    report, links = ParsedReport(mdata, tmp_path), rv.get.table(mdata, "peak_links").query("pval_adj <= 0.05")
    assert report.tables["links (peak_links)"]["peak"] == links["peak"].tolist() != []
    assert report.figures.count(f"The strongest link, at {links['gene'].iloc[0]}") == 1
    factors = rv.get.table(mdata, "motif_scores_tfs")
    assert report.tables["factors (motif_scores_tfs)"]["regulator"] == factors["gene"].tolist() != []


@pytest.mark.parametrize("groups", [["program_1"], []])
def test_programs_have_a_section_beside_the_markers_or_alone(fitted, tmp_path, groups):
    weights = np.zeros((3, len(groups), fitted.n_vars))
    shape = (2, *weights.shape[1:])
    empty = Selection(np.zeros(shape, bool), np.zeros(shape, int), np.zeros((2, 3, 0), int), np.zeros((2, 0), int))
    weights[..., :4] = 2
    result = build_result_from_weights(
        weights, fitted.var_names, groups, factor="program", settings=RunSettings(), selection=None if groups else empty
    )
    write_results(fitted, "mine", {None: result})
    table = pd.DataFrame({"group": pd.array(groups, str)})
    write_table(fitted, "mine", "programs", table.assign(top_features="x", active_fraction=0.1, resembles=""))
    fitted.obsm["mine"] = pd.DataFrame(np.ones((fitted.n_obs, len(groups))), fitted.obs_names, groups)
    for key, headings in [("resvae", ["cell_type"]), ("mine", [])]:
        report = ParsedReport(fitted, tmp_path, key=key)
        assert report.headings == headings + ["Programs"] * len(groups)
        assert ("The programs by label" in report.figures) == bool(groups) != ("No program was found" in report.text)
        assert [set(report.tables[group]["feature"]) for group in groups] == [set(fitted.var_names[:4])] * len(groups)


def test_a_heading_for_each_factor_and_modality(mdata, tmp_path):
    for adata in mdata.mod.values():
        adata.obsm["fate"] = pd.DataFrame(
            {"early": (u := np.arange(adata.n_obs) % 7 / 6), "late": 1 - u}, adata.obs_names
        )
    report = ParsedReport(run(mdata, memberships="fate"), tmp_path, title="A & B")
    assert report.headings == ["cell_type (rna)", "fate (rna)", "cell_type (atac)", "fate (atac)"]
    assert "<title>A &amp; B</title>" in report.html
    assert report.text.count("sums of memberships") == 2
    peaks = rv.get.feature_sets(mdata, modality="atac")["type1"]
    assert report.tables["type1 (cell_type, atac)"]["feature"] == peaks


def test_comparisons_and_trees_are_read_through_key(fitted, tmp_path):
    rv.tl.compare(fitted, {"both": ["type0", "type1"]}, "type2")
    report = ParsedReport(fitted, tmp_path, key="resvae_compare")
    assert "made of type0 and type1 · against type2" in report.labels["both"]
    assert "How the labels are related" not in report.figures
    rv.tl.hierarchy(fitted)
    report = ParsedReport(fitted, tmp_path, key="resvae_hierarchy")
    assert report.figures == ["The markers of each branch"]
    assert set(report.labels) == set(rv.get.feature_sets(fitted, key="resvae_hierarchy"))
    assert all("against" in text for text in report.labels.values())


def test_the_tree_is_the_stored_one_or_else_learnt(tmp_path):
    def tree():
        return re.search('(?s)<div class="picture tree">.*?</div>', ParsedReport(adata, tmp_path).html)[0]

    rates = [("a", slice(20), 8), ("a too", slice(20), 8), ("b", slice(20, 40), 8), ("c", slice(40, 60), 8)]
    adata = run(simulate_cells(rates, dict.fromkeys(["a", "a too", "b", "c"], 80)))
    assert re.findall(r'data-verdict="(?:merged|too few cells to tell)">\s*<a.*</i>(.*)</a>', tree()) == ["a", "a too"]
    rv.tl.hierarchy(adata, {"<mine>": ["b", "c"]})
    assert "<span>&lt;mine&gt;</span>" in tree()


def test_a_result_of_format_1(tmp_path):
    adata = ad.read_h5ad(Path(__file__).parent / "stored" / "format1-pandas2" / "result.h5ad")
    report = ParsedReport(adata, tmp_path)
    assert list(report.labels) == list(rv.get.feature_sets(adata))
    assert "rival" not in report.text.lower()


@given(st.lists(st.floats(width=32) | st.none()))
def test_any_number_survives_json(numbers):
    column = pd.Series(numbers, dtype=float)
    packed = json.loads(json.dumps(tables.encode_column(column, "number").tolist(), allow_nan=False))
    np.testing.assert_allclose(np.array(packed, dtype=float), column, atol=0.0051)


@pytest.fixture(scope="module")
def large_report(tmp_path_factory):
    """48 labels. The first has a set of thousands, and the second has a name and a marker that look like code."""
    names = ["CD4 T", MARKUP, *(f"type{number}" for number in range(2, 48))]
    rates = [(name, number, 60) for number, name in enumerate(names)]
    rates += [(names[0], slice(100, 2200), 9), ("type2", 0, 60), *((name, slice(2200, None), 20) for name in names)]
    adata = simulate_cells(rates, dict.fromkeys(names, 12) | {names[0]: 60}, n_genes=3000)
    adata.X[:, 50] = 0
    renamed = {
        "gene0": "CD4",
        "gene1": FORMULA,
        "gene3": "CD40",
        "gene4": "LACTB",
        "gene50": "SILENT",
        "gene51": "ACTB",
        "gene100": "SEPT7",
        "gene101": "chr13:60177202-60177881",
    }
    adata.var_names = [renamed.get(name, name) for name in adata.var_names]
    run(adata, mask_var=adata.var_names != "gene52")
    rv.tl.enrich(adata, {"<i>thousands": list(adata.var_names[100:400])})
    extreme = {"term": ["infinite", "missing", "finite"], "log2fc": [np.inf, np.nan, 2], "pval_adj": [0, 1e-20, 0.01]}
    write_table(
        adata, "resvae", "extreme", pd.DataFrame(extreme).assign(factor="cell_type", group="type2", overlap=3, fold=2)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_TOTAL_ROWS", 1500)
        return adata, ParsedReport(adata, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def browser():
    playwright, chromium = pytest.importorskip("playwright.sync_api"), shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, large_report):
    page, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url == large_report[1].path.as_uri() or errors.append(request.url))
    page.goto(large_report[1].path.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert not errors


def run_search(page, query):
    page.get_by_role("searchbox").fill(query)
    page.keyboard.press("Enter")
    return page.get_by_role("status").inner_text()


def open_table(page, label):
    article = page.locator("article", has=page.get_by_role("heading", name=label, exact=True))
    article.locator("summary").click()
    article.locator("table").wait_for()
    return article


def read_column(container, title):
    index = container.locator("thead th").all_inner_texts().index(title)
    return container.locator(f"tbody tr > :nth-child({index + 1})").all_inner_texts()


def test_search_answers_in_words_and_survives_back(page, large_report):
    page.evaluate("scrollTo(0, 5000)")
    assert run_search(page, "cd4").startswith("CD4 is selected for 2 labels")
    assert 0 < page.get_by_role("status").bounding_box()["y"] < 200
    assert page.locator("#hits tbody th").all_inner_texts() == ["CD4"] * (2 + 12) + ["CD40"]
    assert run_search(page, "ACTB").startswith("ACTB was measured, but is in no set. It comes closest in")
    closest = everything(large_report[0]).query("feature == 'ACTB'").nlargest(12, "weight")
    rejections = page.locator("#hits .table").first
    assert read_column(rejections, "Label") == closest["group"].tolist()
    assert read_column(rejections, "log2 fold change") == [f"{value:.2f}" for value in closest["log2fc"].round(2) + 0]
    assert read_column(rejections, "Why not selected")[0] == "the difference is not significant"
    assert page.locator("#hits .table").last.locator("tbody th").all_inner_texts() == ["LACTB"]
    statuses = run_search(page, "SILENT, gene52 NOSUCH").split("\n\n")
    assert all(map(str.__contains__, statuses, ["not detected in any cell", "left out", "was not measured"]))
    assert len(statuses) == 3
    assert "1 enriched term" in run_search(page, "<i>thou")
    last = rv.get.feature_sets(large_report[0])["CD4 T"][-1]  # beyond the rows that the table lists
    assert run_search(page, last).startswith(f"{last} is selected for")
    page.get_by_role("status").get_by_role("link").click()
    assert page.locator(".hit th").inner_text() == last
    assert 0 < page.locator(".hit").bounding_box()["y"] < page.viewport_size["height"]
    for region in [
        "chr13:60,177,202-60,177,881",
        "13:60177500",
        "chr13: 60,177,000 - 60,177,300",
        "chr13_60177202_60177881",
    ]:
        assert run_search(page, region).startswith("chr13:60177202-60177881 is selected for 1 label")
    assert run_search(page, "chr13:60,177,999") == "chr13:60177999 is in no measured peak."
    assert run_search(page, "CD4+ T cells") == "“CD4+ T cells” matches the name of 1 label: CD4 T."

    assert MARKUP in run_search(page, FORMULA)
    page.get_by_role("status").get_by_role("link").click()
    assert page.locator("article:target tbody th").first.inner_text() == FORMULA
    page.goto("about:blank")
    for _ in range(2):
        page.go_back()
        assert MARKUP in page.locator("body[data-ready] [role=status]").inner_text()
    assert page.title() == "Markers of cell_type"


def test_tables_sort_copy_and_download(page, large_report):
    article, table = open_table(page, "CD4 T"), rv.get.features(large_report[0], "CD4 T")
    assert len(table) > 2000
    assert "This table leaves out the last" in article.inner_text()
    table = table.head(1500)
    assert read_column(article, "% in label")[0] == f"{table['pct_in'][0]:.1%}"
    article.get_by_role("button", name="Adjusted p").click()
    article.get_by_role("button", name="Confidence").click()
    expected = table.sort_values(["confidence", "rank"], ascending=[False, True])["feature"].tolist()
    assert read_column(article, "Feature") == expected[:15]
    article.get_by_role("button", name="Show all").click()
    article.locator(".rows").evaluate("rows => rows.scrollTop = 5000")
    article.get_by_role("button", name="Confidence").dblclick()
    assert article.locator(".rows").evaluate("rows => rows.scrollTop") == 0
    article.get_by_role("button", name="Copy").click()
    article.get_by_text("Copied 1,500 rows").wait_for()
    assert [
        line.split("\t")[0] for line in page.evaluate("navigator.clipboard.readText()").splitlines()[1:]
    ] == expected

    with page.expect_download() as download:
        open_table(page, MARKUP).get_by_role("button", name="Download CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert next(csv.DictReader(file))["Feature"] == f"'{FORMULA}"

    extreme = page.locator("[id^=part1-analysis]", has_text="extreme")
    extreme.locator("summary").click()
    for order in [["∞", "2.00", ""], ["2.00", "∞", ""]]:
        extreme.get_by_role("button", name="log2 fold change").click()
        assert read_column(extreme, "log2 fold change") == order
    assert read_column(extreme, "Adjusted p") == ["0.010", "< 1e-300", "1.0e-20"]


def test_the_workbook_keeps_text_and_numbers(page, large_report):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download all tables").click()
    workbook = openpyxl.load_workbook(io.BytesIO(download.value.path().read_bytes()))
    header, *rows, note = workbook["CD4 T"].values
    sheet, expected = pd.DataFrame(rows, columns=header), rv.get.features(large_report[0], "CD4 T").head(1500)
    assert sheet["Feature"].tolist() == expected["feature"].tolist()
    np.testing.assert_allclose(sheet["% in label"], expected["pct_in"], atol=0.001)
    np.testing.assert_allclose(sheet["Adjusted p"], expected["pval_adj"], rtol=0.01)
    assert "leaves out the last" in note[0]
    cell = workbook.worksheets[0]["A2"]
    assert (cell.value, cell.data_type, cell.number_format) == (FORMULA, "s", "@")
    assert set(header) < {title for title, _ in workbook["About the columns"].values}


def test_symbols_are_shown_and_identifiers_are_found(browser, adata, tmp_path):
    adata.var["feature_name"] = adata.var_names
    adata.var_names = [f"ENSG{index:011}.2" for index in range(adata.n_vars)]
    report, best = ParsedReport(run(adata), tmp_path), rv.get.features(adata, "type0").iloc[0]
    assert best.symbol in report.labels["type0"]
    with browser.new_page() as page:
        page.goto(report.path.as_uri())
        page.wait_for_selector("body[data-ready]")
        for query in [best.symbol, best.feature, best.feature.removesuffix(".2")]:
            assert run_search(page, query) == f"{best.symbol} is selected for 1 label: type0."


def test_on_a_phone_and_in_print(page):
    page.set_viewport_size({"width": 360, "height": 700})
    article = open_table(page, "CD4 T")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.images].every(image => image.width > 0.5 * image.naturalWidth)")
    figure = page.get_by_role("group", name="The best markers")
    assert figure.evaluate("figure => (figure.scrollLeft = 300, figure.scrollLeft)") == 300
    assert figure.locator(".row-names").bounding_box()["x"] == figure.bounding_box()["x"]
    gene = article.locator("tbody th").first
    left = gene.bounding_box()["x"]
    assert article.locator(".rows").evaluate("rows => (rows.scrollLeft = 999, rows.scrollLeft)") > 100
    assert gene.bounding_box()["x"] == left

    summary = article.locator("summary")
    summary.evaluate(
        "summary => (summary.blur(), scrollBy(0, summary.getBoundingClientRect().top - 5), summary.focus())"
    )
    assert summary.bounding_box()["y"] >= page.get_by_role("search").bounding_box()["height"]

    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert article.locator("tbody tr").count() == 1500
    assert article.locator(".rows").evaluate("rows => rows.clientHeight > 10_000 && rows.scrollWidth <= 700")
