"""Sequences from a genome FASTA, and the motif sites in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from resvae._messages import import_extra

from .gene_sets import build_pair_mask
from .peaks import find_chromosomes
from .text import check_file_exists

UNKNOWN = 4
_CODES = np.full(256, UNKNOWN, np.uint8)
_CODES[list(b"ACGTacgt")] = [0, 1, 2, 3] * 2
_SEPARATOR = np.array([UNKNOWN], np.uint8)
_BASES_PER_BATCH = 5_000_000  # keeps a batch's arrays to some 100 MB
_SCORE_STEP = 0.1  # bits; memelite's default
_SCORE_OFFSET = 1e-4  # bits; more than a rounding error, and summed over a motif far less than a step
_MAX_THRESHOLD = 0.01  # 500 random bases then hold ten matches of any motif


def read_sequences(
    genome: str | Path, regions: pd.DataFrame, item_name: str = "peaks", flank: int = 0
) -> list[np.ndarray]:
    """Return each region's bases as 0 to 3 for ACGT, and `UNKNOWN` for all else and outside the genome."""
    path = check_file_exists(genome)
    try:
        fasta = import_extra("pysam", "genome").FastaFile(str(path))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{path.name} cannot be read as a genome. It must be FASTA, plain or compressed with bgzip (not gzip), "
            "with its index from `samtools faidx` beside it or in a directory where that can be written."
        ) from error
    with fasta:
        chroms = find_chromosomes(regions["chrom"], fasta.references, "the genome", item_name)
        out_of_bounds = regions[regions["end"] > chroms.map(dict(zip(fasta.references, fasta.lengths, strict=True)))]
        if len(out_of_bounds):
            example = "{}:{}-{}".format(*out_of_bounds.iloc[0])
            raise ValueError(
                f"{len(out_of_bounds)} {item_name} end beyond their chromosome, such as {example}. "
                f"Is {path.name} the assembly that they were called on?"
            )
        sequences = []
        for chrom, start, end in zip(chroms, regions["start"] - flank, regions["end"] + flank, strict=True):
            text = "N" * -start + fasta.fetch(chrom, max(start, 0), end) if isinstance(chrom, str) else ""
            sequences.append(_CODES[np.frombuffer(text.ljust(end - start, "N").encode(), np.uint8)])
    return sequences


def compute_gc_content(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Return the proportion of G and C among each sequence's known bases, or NaN if it has none."""
    counts = np.array([np.bincount(sequence, minlength=UNKNOWN + 1)[:UNKNOWN] for sequence in sequences])
    return counts[:, 1:3].sum(axis=1) / np.where(counts.any(axis=1), counts.sum(axis=1), np.nan)


def check_threshold(threshold: float) -> None:
    """Reject a p-value at which nearly every peak would match every motif."""
    if not 0 < threshold <= _MAX_THRESHOLD:
        raise ValueError(
            f"threshold is the p-value of a motif match, above 0 and at most {_MAX_THRESHOLD}, not {threshold!r}."
        )


def scan_sequences(
    motifs: Mapping[str, np.ndarray], sequences: Sequence[np.ndarray], threshold: float
) -> Iterator[pd.DataFrame]:
    """Yield the matches on both strands, a batch of sequences at a time: `motif`, `sequence`, `start` and `strand`."""
    fimo = import_extra("memelite", "genome").fimo
    matrices = [_round_to_score_grid(matrix) for matrix in motifs.values()]
    widths = np.array([matrix.shape[1] for matrix in matrices])
    # A short motif cannot reach a small p-value even with its consensus, which then counts as a match.
    thresholds = np.maximum(threshold, 1.5 * 0.25**widths)
    batch = np.cumsum([len(sequence) for sequence in sequences]) // _BASES_PER_BATCH
    for indices in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1):
        # One long sequence needs no padding. A match that touches a separator or an unknown base is dropped.
        joined = np.concatenate([part for index in map(int, indices) for part in (sequences[index], _SEPARATOR)])
        offsets = np.cumsum([0, *(len(sequences[index]) + 1 for index in map(int, indices))])
        n_unknown = np.r_[0, np.cumsum(joined == UNKNOWN)]
        one_hot = (joined == np.arange(4, dtype=np.uint8)[:, None]).view(np.int8)[None]
        for batch_threshold in np.unique(thresholds):
            rows = np.flatnonzero(thresholds == batch_threshold)
            hits = fimo(
                {str(row): matrices[row] for row in rows},
                one_hot,
                bin_size=_SCORE_STEP,
                eps=0.0,
                threshold=batch_threshold,
            )
            motif = np.repeat(rows, [len(motif_hits) for motif_hits in hits])
            start = np.concatenate([motif_hits["start"].to_numpy(np.int64) for motif_hits in hits])
            forward = np.concatenate([motif_hits["strand"].to_numpy() == "+" for motif_hits in hits])
            sequence_index = np.repeat(np.arange(len(indices)), np.diff(offsets))[start]
            table = {"motif": motif, "sequence": indices[sequence_index], "start": start - offsets[sequence_index]}
            known = n_unknown[start + widths[motif]] == n_unknown[start]
            yield pd.DataFrame(table | {"strand": np.where(forward, 1, -1)})[known]


def _round_to_score_grid(matrix: np.ndarray) -> np.ndarray:
    """Round log odds to just above the grid points that p-values are computed for.

    memelite compares unrounded scores with a rounded threshold, which accepts several times too many k-mers
    for a motif whose columns are similar.
    """
    return 0.25 * 2 ** (np.round(np.log2(matrix / 0.25) / _SCORE_STEP) * _SCORE_STEP + _SCORE_OFFSET)


def build_match_mask(
    motifs: Mapping[str, np.ndarray], sequences: Sequence[np.ndarray], threshold: float
) -> sparse.csr_array:
    """Return a mask of motifs by sequences."""
    shape = (len(motifs), len(sequences))
    masks = (
        build_pair_mask(hits["motif"], hits["sequence"], shape) for hits in scan_sequences(motifs, sequences, threshold)
    )
    return sum(masks, sparse.csr_array(shape, dtype=bool))


def find_motif_sites(matrix: np.ndarray, genome: str | Path, peaks: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """Return the `chrom`, `start`, `end` and `strand` of one motif's matches in the peaks."""
    hits = pd.concat(scan_sequences({"motif": matrix}, read_sequences(genome, peaks), threshold), ignore_index=True)
    sites = peaks.iloc[hits["sequence"]].reset_index(drop=True)
    start = sites["start"] + hits["start"]
    return sites.assign(start=start, end=start + matrix.shape[1], strand=hits["strand"])
