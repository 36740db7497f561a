"""The evaluation of release 0.2.0, frozen.

That release did not store the tables of a result with more than 500,000 groups times features. This code computes them
from the stored fit. Its formulas and constants are part of format 2, and must not follow those of `_inference`.
"""

from .contrasts import SHARED
from .tables import NO_REPLICATES, compute_member_weights, evaluate_format_2

__all__ = ["NO_REPLICATES", "SHARED", "compute_member_weights", "evaluate_format_2"]
