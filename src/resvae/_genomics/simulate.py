"""A genome, motifs and fragments that fit simulated peak counts."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from resvae._messages import import_extra

from .peaks import parse_peaks

_MOTIF_WIDTH = 12  # about that of a JASPAR motif
_DECOY_COUNT = 6  # motifs that no label binds
_CHROMOSOME_TAIL = 20_000  # bases after the last peak, which hold the rest of its gene
_MARKER_MATCH_RATE, _BACKGROUND_MATCH_RATE = 0.8, 0.05  # the proportion of peaks that get a motif
_PROTECTION_RATE = 0.85  # the proportion of insertions that a is_bound site prevents


def write_simulated_files(rna: AnnData, atac: AnnData, output_directory: Path, rng: np.random.Generator) -> None:
    """Write the files of :func:`resvae.datasets.multiome`, and `rna.var["regulator_of"]`."""
    pysam = import_extra("pysam", "genome")
    output_directory.mkdir(parents=True, exist_ok=True)
    peaks, labels = parse_peaks(atac.var_names), atac.obs["cell_type"].cat.categories
    names = [*labels, *(f"decoy{number}" for number in range(_DECOY_COUNT))]
    consensus_sequences = rng.integers(4, size=(len(names), _MOTIF_WIDTH))
    marker_label = atac.var["marker_of"].cat.codes.to_numpy()
    background_motif = np.where(
        rng.random(len(peaks)) < _BACKGROUND_MATCH_RATE, rng.integers(len(names), size=len(peaks)), -1
    )
    peaks["motif"] = np.where(
        (marker_label >= 0) & (rng.random(len(peaks)) < _MARKER_MATCH_RATE), marker_label, background_motif
    )
    peaks["site"] = (peaks["start"] + peaks["end"] - _MOTIF_WIDTH) // 2

    (output_directory / "motifs.jaspar").write_text("".join(map(_format_jaspar, names, consensus_sequences)))
    families = _assign_motif_families(rna, len(names))
    records = (_format_jaspar(f"M{motif} {gene}", consensus_sequences[motif]) for motif, gene in families)
    (output_directory / "transcription_factors.jaspar").write_text("".join(records))
    (output_directory / "genome.fa").write_bytes(
        b"".join(
            _format_fasta(chrom, chromosome_peaks, consensus_sequences, rng)
            for chrom, chromosome_peaks in peaks.groupby("chrom")
        )
    )
    pysam.faidx(str(output_directory / "genome.fa"))
    _simulate_fragments(atac, peaks, rng).to_csv(
        output_directory / "fragments.tsv", sep="\t", header=False, index=False
    )
    pysam.tabix_index(str(output_directory / "fragments.tsv"), preset="bed", force=True)


def _assign_motif_families(rna: AnnData, motif_count: int) -> list[tuple[int, str]]:
    """Pair each motif with a gene that is no marker, and a label's motif also with a marker of it and of another."""
    genes = pd.DataFrame(rna.var).sort_values("base_mean", ascending=False)["marker_of"]
    first, second = (genes[genes.groupby(genes, observed=True).cumcount() == rank].sort_values() for rank in (0, 1))
    rna.var["regulator_of"] = first
    ordinary = genes.index[genes.isna()][:motif_count]
    return sorted(pair for names in (first.index, np.roll(second.index, 1), ordinary) for pair in enumerate(names))


def _format_jaspar(name: str, consensus: np.ndarray) -> str:
    rows = (" ".join(np.where(consensus == base, "97", "1")) for base in range(4))
    return f">{name}\n" + "".join(f"{letter} [ {row} ]\n" for letter, row in zip("ACGT", rows, strict=True))


def _format_fasta(chrom: str, peaks: pd.DataFrame, consensus_sequences: np.ndarray, rng: np.random.Generator) -> bytes:
    bases = rng.integers(4, size=peaks["end"].max() + _CHROMOSOME_TAIL, dtype=np.uint8)
    for site, motif in peaks.loc[peaks["motif"] >= 0, ["site", "motif"]].to_numpy():
        bases[site : site + _MOTIF_WIDTH] = (
            consensus_sequences[motif] if rng.random() < 0.5 else 3 - consensus_sequences[motif][::-1]
        )
    return f">{chrom}\n".encode() + np.frombuffer(b"ACGT", np.uint8)[bases].tobytes() + b"\n"


def _simulate_fragments(atac: AnnData, peaks: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    counts = sparse.coo_array(atac.X)
    cell, peak = (np.repeat(index, counts.data.astype(int)) for index in (counts.row, counts.col))
    start, end, site, motif = (peaks[column].to_numpy()[peak] for column in ("start", "end", "site", "motif"))
    cuts, replacements = rng.integers(start, end, size=(2, 2, len(peak)))
    is_bound = motif == atac.obs["cell_type"].cat.codes.to_numpy()[cell]
    is_blocked = is_bound & (cuts >= site) & (cuts < site + _MOTIF_WIDTH) & (rng.random(cuts.shape) < _PROTECTION_RATE)
    cuts = np.sort(np.where(is_blocked, replacements, cuts), axis=0)
    table = {"chrom": peaks["chrom"].array.take(peak), "start": cuts[0], "end": cuts[1] + 1}
    return pd.DataFrame(table | {"cell": atac.obs_names.array.take(cell), "reads": 1}).sort_values(["chrom", "start"])
