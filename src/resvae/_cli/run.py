"""`resvae run`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any

import resvae as rv

from .outputs import OutputDirectory

if TYPE_CHECKING:
    from resvae._data.modalities import Data


def execute(options: Namespace) -> None:
    """Run the ensemble on a file. Each library is imported only once the checks that do not need it have passed."""
    if not (options.groupby or options.labels or options.memberships or options.trend_key):
        raise ValueError("No labels were given. Pass --groupby, --labels, --memberships or --trend-key.")
    if bool(options.motifs) != bool(options.genome):
        raise ValueError("--motifs and --genome must be passed together.")
    inputs = [options.input, options.labels, options.annotation, options.motifs, options.genome]
    directory = OutputDirectory(options.out, [path for path in inputs if path is not None], options.overwrite)
    with directory.open():
        from .exports import Export
        from .matrices import open_input
        from .study import build_arguments

        with open_input(options.input) as source:
            export = Export(source, options, "resvae")
            directory.check(export.list_file_names())
            _check_modalities(source.data, options)
            _run_tools(source.data, options, build_arguments(source.data, options))
            names = export.write_files(directory)
    print(f"Wrote {', '.join(names)} to {options.out}")


def _check_modalities(data: Data, options: Namespace) -> None:
    from resvae._data.matrix import choose_modalities
    from resvae._genomics.peaks import has_peak_names

    are_peaks = {has_peak_names(adata.var_names) for adata in choose_modalities(data, options.modality).values()}
    if options.annotation and are_peaks != {True, False}:
        raise ValueError(f"--annotation needs a modality of genes and one of peaks, which {options.input} lacks.")
    if options.motifs and True not in are_peaks:
        raise ValueError(f"--motifs needs features named like 'chr1:100-600', which {options.input} lacks.")


def _run_tools(data: Data, options: Namespace, arguments: dict[str, Any]) -> None:
    selection = {"cutoff": options.cutoff, "fdr": options.fdr}
    rv.tl.ensemble(
        data,
        **arguments,
        **selection,
        exclude_unmeasured=not options.keep_unmeasured,
        n_members=options.n_members,
        config=None if options.estimator == "vae" else getattr(rv.Config, options.estimator)(),
        checkpoint_dir=options.checkpoint_dir,
    )
    if options.min_log2fc is not None or options.min_pct is not None:
        rv.tl.select(
            data, **selection, min_log2fc=options.min_log2fc, min_pct=options.min_pct, modality=options.modality
        )
    if options.check_labels:
        rv.tl.check_labels(data)
    if options.annotation:
        rv.tl.link_peaks(data, options.annotation)  # type: ignore[arg-type]
    if options.motifs:
        rv.tl.score_motifs(data, motifs=options.motifs, genome=options.genome)
