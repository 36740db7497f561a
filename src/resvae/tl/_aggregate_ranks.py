"""One ranking from any lists."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy import special

from resvae._inference.selection import is_count
from resvae._messages import check_choice, format_names, warn
from resvae._stats import rra
from resvae._stats.maic import compute_maic_scores

Method = Literal["rra", "maic", "stuart", "mean", "median", "min", "geom.mean"]
_SIGNIFICANT_DIGITS = 13  # of the 16 that a float holds


def aggregate_ranks(
    lists: Sequence[Iterable[Any]] | Mapping[Any, Iterable[Any]] | pd.DataFrame,
    *,
    method: Method = "rra",
    ranked: Any = None,
    top: int | None = None,
    n_items: Any = None,
    full: bool = False,
    top_cutoff: Any = None,
    exact: bool = False,
    weights: Any = None,
    categories: Any = None,
) -> pd.DataFrame:
    """Merge complete, partial or unranked lists into one ranking.

    `ranked`, `n_items`, `top_cutoff`, `weights` and `categories` take one value, one for each list, or a dict by name.

    Parameters
    ----------
    lists
        Lists of items, best first. A dict or a DataFrame's columns name them. Missing values are skipped.
    method
        `"rra"` is robust rank aggregation (Kolde et al. 2012) and `"maic"` is meta-analysis by information content
        (Li et al. 2020). The rest are the other scores of R's RobustRankAggreg.
    ranked
        Whether a list's order means anything. By default only a `set` is unranked.
        Outside MAIC, all items of an unranked list share its last position.
    top
        Cut each ranked list to this many items. MAIC needs that for lists that all hold the same items.
    n_items
        How many items a list was chosen from (`N` in R). By default, the distinct items of all lists.
    full
        An item that a list lacks was never measured there. By default it ranks last.
    top_cutoff
        RRA: the fraction of `n_items` at which a list is known to stop.
    exact
        RRA: `score` is the exact p-value of rho, and not its upper bound.
    weights
        RRA: how much each list counts. Only their ratios matter.
    categories
        MAIC: lists of one category do not confirm each other. By default each list is its own.

    Returns
    -------
    A table, best first, of `item`, `rank`, `score` and `n_lists` (that hold the item). A good `score` is large for
    MAIC and small otherwise. RRA adds `rra_score`, which is -log10 of the uncapped rho.
    MAIC puts the weights that it learnt in `attrs["list_weights"]`.

    Examples
    --------
    >>> import resvae as rv
    >>> rv.tl.aggregate_ranks([["a", "b", "c"], ["b", "a"], ["b", "d"]], n_items=100)["item"].tolist()
    ['b', 'a', 'd', 'c']
    """
    check_choice("method", method, get_args(Method))
    given = {"top_cutoff": top_cutoff, "weights": weights, "n_items": n_items, "categories": categories}
    _check_options(method, given | {"exact": exact or None, "full": full or None}, top)
    named = _name_lists(lists)
    names = list(named)
    is_ranked = _broadcast_option(
        "ranked", [not isinstance(listed, Set) for listed in named.values()] if ranked is None else ranked, names
    )
    complete = [_validate_items(name, listed, method) for name, listed in named.items()]
    truncated = [listed[:top] if ordered else listed for listed, ordered in zip(complete, is_ranked, strict=True)]
    codes, items = pd.factorize(pd.concat(truncated))
    coded_lists = np.split(codes, np.cumsum([len(listed) for listed in truncated])[:-1])
    table = pd.DataFrame({"item": items.infer_objects(), "n_lists": np.bincount(codes)})
    if method == "maic":
        table["score"], list_weights = _score_maic(
            coded_lists, len(items), is_ranked, _broadcast_option("categories", categories, names)
        )
        table.attrs["list_weights"] = dict(zip(names, list_weights.tolist(), strict=True))
        sort_key = -table["score"]
    else:
        sizes = np.array([len(listed) for listed in complete])
        if n_items is None:
            n_items = len(items) if top is None else pd.concat(complete).nunique()
        totals = sizes if full else _broadcast_positive("n_items", n_items, names)
        if (totals < sizes).any():
            raise ValueError(f"n_items={n_items!r} is below the length of a list ({sizes.max()}).")
        ranks = np.full((len(items), len(names)), np.nan if full else 1.0)
        for column, (listed, total, ordered) in enumerate(zip(coded_lists, totals, is_ranked, strict=True)):
            ranks[listed, column] = (np.arange(1, len(listed) + 1) if ordered else len(listed)) / total
        if method == "rra":
            table["score"], table["rra_score"] = _score_rra(ranks, names, top_cutoff, weights, exact)
            sort_key = table["score"] if exact and full else -table["rra_score"]
        else:
            table["score"] = sort_key = _score_without_rra(method, ranks)
    # Rounding keeps equal scores in their order of appearance, whatever their last bits.
    mantissa, exponent = np.frexp(np.asarray(sort_key))
    order = np.argsort(np.ldexp(mantissa.round(_SIGNIFICANT_DIGITS), exponent), kind="stable")
    table = table.iloc[order].reset_index(drop=True)
    table.insert(1, "rank", np.arange(1, len(table) + 1))
    table["n_lists"] = table.pop("n_lists")
    return table


def _check_options(method: str, options: dict[str, Any], top: int | None) -> None:
    given = {name for name, value in options.items() if value is not None}
    accepted = {"maic": {"categories"}, "rra": set(options) - {"categories"}}.get(method, {"n_items", "full"})
    if given - accepted:
        raise ValueError(
            f"method={method!r} does not take {format_names(sorted(given - accepted))}. "
            f"It takes {format_names(sorted(accepted))}."
        )
    for one, other in [("weights", "exact"), ("weights", "top_cutoff"), ("full", "top_cutoff"), ("full", "n_items")]:
        if {one, other} <= given:
            raise ValueError(f"{one} and {other} assume different null models. Give only one of them.")
    if top is not None and (not is_count(top) or "full" in given):
        raise ValueError(f"top must be a whole number of at least 1, and cannot go with full=True. It is {top!r}.")


def _name_lists(lists: Any) -> dict[Any, Any]:
    named = dict(lists.items()) if isinstance(lists, Mapping | pd.DataFrame) else dict(enumerate(lists))
    if not named:
        raise ValueError("There are no lists to aggregate: lists is empty.")
    if not all(pd.api.types.is_list_like(listed) for listed in named.values()):
        raise TypeError("lists must hold lists of items, such as [['a', 'b'], ['b', 'c']].")
    return named


def _validate_items(name: Any, given: Iterable[Any], method: str) -> pd.Series:
    # A set's order changes from one run of Python to the next.
    listed = sorted(given, key=str) if isinstance(given, Set) else given if hasattr(given, "dtype") else list(given)
    items = pd.Series(listed, dtype=object).dropna()
    if items.empty:
        raise ValueError(f"The list {name!r} is empty. Leave it out.")
    repeated = items.duplicated()
    if repeated.any() and method != "maic":
        raise ValueError(f"The list {name!r} repeats {format_names(items[repeated].unique(), 3)}. List each item once.")
    return items[~repeated]


def _broadcast_option(option: str, value: Any, names: list[Any]) -> list[Any]:
    if isinstance(value, Mapping):
        if set(value) != set(names):
            raise ValueError(
                f"{option} must name each list once: {format_names(names)}. It names {format_names(value)}."
            )
        return [value[name] for name in names]
    values = list(value) if pd.api.types.is_list_like(value) else [value] * len(names)
    if len(values) != len(names):
        raise ValueError(f"{option} has {len(values)} values for {len(names)} lists. Give one for each.")
    return values


def _broadcast_positive(option: str, value: Any, names: list[Any]) -> np.ndarray:
    numbers = np.array(_broadcast_option(option, value, names), dtype=float)
    if not (np.isfinite(numbers) & (numbers > 0)).all():
        raise ValueError(f"{option} must be positive numbers, not {value!r}.")
    return numbers


def _score_maic(
    lists: list[np.ndarray], n_items: int, ranked: list[bool], categories: list[Any]
) -> tuple[np.ndarray, ...]:
    text = ["" if pd.isna(category) else re.sub(" +", "-", str(category).strip().upper()) for category in categories]
    codes = pd.factorize(np.array([category or index for index, category in enumerate(text)], dtype=object))[0]
    if not codes.any():
        warn("All lists are of one category, so MAIC scores every item 1. Give independent lists their own.")
    elif all(len(items) == n_items for items in lists):
        warn("All lists hold the same items, so MAIC's scores barely differ. Cut the lists with top=.")
    return compute_maic_scores(lists, n_items, ranked, codes)


def _score_rra(
    ranks: np.ndarray, names: list[Any], top_cutoff: Any, weights: Any, exact: bool
) -> tuple[np.ndarray, ...]:
    if top_cutoff is not None:
        cutoffs = _broadcast_positive("top_cutoff", top_cutoff, names)
        if (cutoffs > 1).any() or ((ranks < 1) & (ranks > cutoffs * (1 + 10.0**-_SIGNIFICANT_DIGITS))).any():
            raise ValueError(f"top_cutoff must lie between a list's length over n_items and 1, not {top_cutoff!r}.")
        scores = rra.compute_log_truncated_scores(ranks, cutoffs)
    else:
        relative = None if weights is None else _broadcast_positive("weights", weights, names)
        scores = rra.compute_log_beta_scores(ranks, None if relative is None else relative / relative.mean())
    minimum, measured_counts = np.nanmin(scores, axis=1), np.isfinite(ranks).sum(axis=1)
    log_rho = minimum + np.log(measured_counts)
    score = np.exp(np.minimum(log_rho, 0))
    for n in np.unique(measured_counts) if exact else []:
        score[measured_counts == n] = rra.compute_exact_pvalues(minimum[measured_counts == n], n)
    return score, -log_rho / np.log(10)


def _score_without_rra(method: str, ranks: np.ndarray) -> np.ndarray:
    measured_counts = np.isfinite(ranks).sum(axis=1)
    if method == "stuart":
        score = np.empty(len(ranks))
        for n in np.unique(measured_counts):
            score[measured_counts == n] = rra.compute_stuart_scores(np.sort(ranks[measured_counts == n], axis=1)[:, :n])
        return score
    if method == "mean":
        return special.ndtr((np.nanmean(ranks, axis=1) - 0.5) * np.sqrt(12 * measured_counts))
    if method == "geom.mean":
        return np.exp(np.nanmean(np.log(ranks), axis=1))
    return np.nanmin(ranks, axis=1) if method == "min" else np.nanmedian(ranks, axis=1)
