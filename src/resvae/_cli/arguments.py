"""The command line's arguments. Only the standard library is imported."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NoReturn

import resvae


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"resvae: error: {message} (see '{self.prog} --help')\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. Each subcommand is the name of a module with an `execute` function."""
    parser = _Parser(prog="resvae", description="Find the genes or peaks that characterise each label.")
    parser.add_argument("--version", action="version", version=resvae.__version__)
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    demo = add_command("demo", help="run on blood cells that ship with scanpy, print the sets and save a plot")
    demo.add_argument("--out", type=Path, default=Path("resvae_demo.png"), help="the plot (default: %(default)s)")
    for name, add_arguments, description in (
        ("run", _add_run_arguments, "find each label's features, and write tables, sets and a report"),
        ("programs", _add_programs_arguments, "find gene programs that the labels do not explain"),
        ("predict", _add_predict_arguments, "label the cells of a file from an earlier run"),
    ):
        command = add_command(name, help=description)
        formats = "h5ad, h5mu, zarr, or Cell Ranger's .h5 file, or a directory with a matrix.mtx"
        command.add_argument("input", type=Path, help=formats)
        matrix = command.add_mutually_exclusive_group()
        matrix.add_argument("--layer", help="read this layer and not X")
        matrix.add_argument("--use-raw", action="store_const", const=True, help="read .raw and not X")
        add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _add_shared_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the directory to write to")
    add("--overwrite", action="store_true", help="replace the output of an earlier run")
    add("--no-annotated", dest="annotated", action="store_false", help="write no annotated copy of the input")
    add("--groupby", action="append", metavar="COLUMN", help="a column of labels; repeat it for several factors")
    add("--labels", type=Path, metavar="FILE", help="a CSV or TSV of labels or memberships by barcode")
    add(
        "--batch-key",
        action="append",
        metavar="COLUMN",
        help="a column of batches, or of decimal numbers as a covariate; repeat it for several",
    )
    add("--modality", action="append", metavar="NAME", help="repeat it for several (default: all)")
    add("--mask-var", metavar="COLUMN", help="a boolean var column: use only these features")
    add(
        "--gene-symbols",
        type=_parse_optional_text,
        default="auto",
        metavar="COLUMN",
        help="the var column of symbols beside Ensembl IDs, auto (default) or none",
    )
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--n-jobs", type=int, metavar="N", help="cores to use (default: all)")
    add("--accelerator", default="auto", help="auto (default), cpu or gpu")


def _add_run_arguments(command: argparse.ArgumentParser) -> None:
    _add_shared_arguments(command)
    add = command.add_argument_group("the study").add_argument
    add("--memberships", metavar="KEY", help="an obsm entry of soft identities, or a name for those of --labels")
    add("--trend-key", metavar="COLUMN", help="a numeric column, such as a dose or an age, to test for a trend")
    add(
        "--reference",
        action="append",
        metavar="LABEL",
        help="compare the other labels with this one; for several factors, repeat it as FACTOR=LABEL",
    )
    add("--sample-key", metavar="COLUMN", help="a column of biological replicates, auto (default) or none")
    add("--within", metavar="COLUMN", help="compare the labels inside each level of this column")
    add("--keep-unmeasured", action="store_true", help="take all zeros as measured, even after an outer join")

    group = command.add_argument_group("the estimator")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--estimator",
        choices=("vae", "linear", "paper"),
        default="vae",
        help="vae (default); linear, which trains nothing and is fastest; or the published model, which takes hours",
    )
    add("--paper", dest="estimator", action="store_const", const="paper", help="short for --estimator paper")
    add = group.add_argument
    add("--n-members", type=int, default=20, metavar="N", help="default: %(default)s")
    add("--checkpoint-dir", type=Path, metavar="DIR", help="save members here, and resume from them")

    add = command.add_argument_group("the selection").add_argument
    add("--cutoff", type=_parse_cutoff, default="auto", help="auto (default), binned, elbow, none or a count")
    add("--fdr", type=_parse_rate, default=0.05, help="a rate (default: %(default)s) or none")
    add("--min-log2fc", type=float, metavar="X", help="select only features with at least this log2 fold change")
    add("--min-pct", type=float, metavar="X", help="select only features in at least this fraction of the cells")

    add = command.add_argument_group("further output").add_argument
    add("--all-features", action="store_true", help="write one table of all features, selected or not, up and down")
    add("--check-labels", action="store_true", help="score how well each cell fits its label")
    add("--annotation", type=Path, metavar="FILE", help="a GTF or BED of genes: link the peaks of paired cells to them")
    add("--motifs", type=Path, metavar="FILE", help="score these motifs in the peaks, with --genome")
    add("--genome", type=Path, metavar="FASTA", help="the sequence of the peaks' assembly")


def _add_programs_arguments(command: argparse.ArgumentParser) -> None:
    _add_shared_arguments(command)
    command.add_argument("--n-programs", type=int, default=None, metavar="N", help="default: chosen from the data")


def _add_predict_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("reference", type=Path, help="the directory of 'resvae run', or an h5ad, h5mu or zarr file with a result")
    add("--out", type=Path, required=True, metavar="FILE", help="the .csv or .tsv file to write")
    add("--probabilities", action="store_true", help="add a column with each label's probability")
    add("--groupby", metavar="COLUMN", help="the input's clusters, each of which gets one label too")
    add("--keep-unmeasured", action="store_true", help="take all zeros as measured, even after an outer join")
    add("--factor", metavar="COLUMN", help="whose labels to give, if the run had several (default: the first)")
    add("--modality", metavar="NAME", help="use only this modality")
    add("--key", default="resvae", help="the result's key in the reference (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the file if it exists")


def _parse_cutoff(text: str) -> str | int | None:
    if text not in ("auto", "binned", "elbow", "none") and not text.isdigit():
        raise argparse.ArgumentTypeError(f"choose auto, binned, elbow, none or a count, not {text!r}")
    return int(text) if text.isdigit() else _parse_optional_text(text)


def _parse_rate(text: str) -> float | None:
    try:
        return None if text == "none" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"choose a number or none, not {text!r}") from None


def _parse_optional_text(text: str) -> str | None:
    return None if text.lower() == "none" else text
