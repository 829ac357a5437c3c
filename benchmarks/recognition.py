"""Count the training videos of a set that are recognized in other sets, and the held-out ones falsely matched.

    python benchmarks/recognition.py SHARDS COPY...

Ground truth comes from the names: two inputs are the same video if their file names contain the same first number.
"""

import argparse
import re

import numpy as np

from faceshards.shardset import ShardSet
from faceshards.store.manifest import SPLITS
from supcon_mpl.common.console import print_table


def parse_video_numbers(shards: ShardSet, rows: np.ndarray) -> set[str]:
    names = shards.get_video_names(np.unique(shards.samples["video"][rows]))
    return {match[0] for name in names if (match := re.search(r"\d+", name.rpartition("/")[2]))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=ShardSet)
    parser.add_argument("copies", type=ShardSet, nargs="+")
    args = parser.parse_args()
    training = args.shards.samples["split"] == SPLITS.index("train")
    video_sets = parse_video_numbers(args.shards, training), parse_video_numbers(args.shards, ~training)
    rows = []
    for copy in args.copies:
        present = parse_video_numbers(copy, np.arange(len(copy.samples)))
        recognized = parse_video_numbers(copy, copy.shares_group(args.shards.identities(training)))
        rows.append(
            (copy.location, *(f"{len(videos & recognized)} of {len(videos & present)}" for videos in video_sets))
        )
    print_table(["copy", "training videos recognized", "held-out videos falsely matched"], rows)


if __name__ == "__main__":
    main()
