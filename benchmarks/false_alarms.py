"""Fit the threshold on a random subset of the unseen real groups, and measure false positives on the rest."""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import binom, hypergeom

from supcon_mpl import Predictor
from supcon_mpl.common.console import print_table, stdout_console
from supcon_mpl.evaluation.threshold import (
    compute_min_group_count,
    compute_min_threshold,
    open_real_videos,
    score_groups,
    select_unseen_reals,
)

HEADER = ["target FPR", "fit groups", "held-out groups", "mean FPR", "splits over", "expected", "significantly over"]


def evaluate_random_splits(scores: np.ndarray, target_rate: float, fit_count: int, split_count: int) -> list[str]:
    """Return one table row for `split_count` random splits of `scores`.

    The held-out set is finite too, so its rate exceeds `target_rate` more often than the true rate does. The
    hypergeometric distribution gives the expected fraction of such splits.
    """
    rng, rates, holdout_count = np.random.default_rng(0), [], len(scores) - fit_count
    for _ in range(split_count):
        fit_scores, holdout_scores = np.split(rng.permutation(scores), [fit_count])
        rates.append(np.mean(holdout_scores >= compute_min_threshold(fit_scores, target_rate)))
    above = fit_count - int(np.ceil(compute_min_threshold(np.arange(fit_count, dtype=float), target_rate)))
    expected = hypergeom.cdf(above, len(scores), fit_count, above + int(target_rate * holdout_count) + 1)
    chance_bound = binom.ppf(0.95, holdout_count, target_rate) / holdout_count
    metrics = np.mean(rates), np.mean(np.array(rates) > target_rate), expected, np.mean(np.array(rates) > chance_bound)
    return [f"{target_rate:.0%}", str(fit_count), str(holdout_count), *(f"{metric:.2%}" for metric in metrics)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help="or directories, as `export --real` takes them")
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    predictor = Predictor(args.model)
    with open_real_videos(args.shards) as sets:
        scores = score_groups(predictor, list(select_unseen_reals(sets, predictor.model.seen_groups))).max_scores
    stdout_console.print(
        f"{len(scores):,} real groups that the model never saw; {np.mean(scores >= 0.5):.1%} reach 0.5."
    )
    rows = []
    for target_rate in (0.05, 0.01):
        sizes = sorted(
            {compute_min_group_count(target_rate), max(compute_min_group_count(target_rate), len(scores) // 2)}
        )
        rows += [evaluate_random_splits(scores, target_rate, size, args.splits) for size in sizes if size < len(scores)]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
