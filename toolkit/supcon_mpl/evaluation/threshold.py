"""Fitting of a decision threshold that bounds the false positive rate on real videos.

The threshold is an order statistic of one score per group, so the bound is distribution-free: it assumes only that new
groups come from the same distribution as the fitting groups.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from faceshards.build import build
from faceshards.errors import UnreadableInputError, get_skip_reason
from faceshards.options import ShardOptions
from faceshards.ranks import count_usable_cores
from faceshards.shardset import SPLITS, ShardSet
from faceshards.store.manifest import FAKE, MANIFEST_FILENAME, REAL, WORK_DIRECTORY
from faceshards.workers import MAX_THREADS
from supcon_mpl.common.console import create_progress_bar, print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.subsets import has_label, is_in_split
from supcon_mpl.inference.predictor import Predictor
from supcon_mpl.inference.sampling import FrameSampler
from supcon_mpl.inference.scorer import ShardVideoScores
from supcon_mpl.inference.verdicts import DecisionRule, FileAnalysis
from supcon_mpl.models.store import DecisionThreshold, SeenGroups

CONFIDENCE = 0.95
MIN_FRAME_RATE = 23.9
"""Frames per second assumed for shards, which have no timestamps. A lower rate gives segments higher scores."""

GROUPING_FRAME_COUNT = 4
"""Frames per video of a media directory: enough to identify each video and to assign groups."""


class RealVideos(NamedTuple):
    shards: ShardSet
    rows: np.ndarray
    directory: Path | None = None
    """If set, the media files in this directory are scored, and `shards` only supplies their groups."""

    @property
    def name(self) -> str:
        return str(self.directory or self.shards.location)

    def count_unique(self, column: str) -> int:
        return len(np.unique(self.shards.samples[column][self.rows]))


class GroupScores(NamedTuple):
    max_scores: np.ndarray
    """For each group, the highest threshold at which `predict` could classify one of its videos as fake."""
    max_face_count: int


class ThresholdFit(NamedTuple):
    threshold: DecisionThreshold
    identities: np.ndarray
    """Identities of the fitting groups, which must be excluded from later evaluations."""


def compute_min_group_count(false_alarms: float) -> int:
    return math.ceil(math.log1p(-CONFIDENCE) / math.log1p(-false_alarms))


def compute_min_threshold(scores: np.ndarray, false_alarms: float) -> float:
    """Return the lowest threshold whose false positive rate is at most `false_alarms`, with `CONFIDENCE`.

    It lies just above the kth highest of `scores`, where k follows from the binomial distribution.
    """
    rank = np.count_nonzero(bdtr(np.arange(len(scores)), len(scores), false_alarms) <= 1 - CONFIDENCE)
    if not rank:
        raise ValueError(f"{len(scores)} scores cannot bound the false positive rate at {false_alarms}")
    return float(np.nextafter(np.sort(scores)[-rank], np.inf))


def fit_threshold(model: Path, locations: Sequence[str | Path], false_alarms: float) -> ThresholdFit:
    """Fit a threshold on the real videos in `locations`, each a shard set or a directory of videos and images."""
    if not 1e-9 <= false_alarms < 1:
        raise UserError(f"--false-alarms must be a fraction above 0 and below 1, got {false_alarms}; for 1%, pass 0.01")
    predictor = Predictor(model)
    with open_real_videos(locations) as sets:
        return _fit_on_sets(
            predictor, _select_fitting_sets(sets, predictor.model.seen_groups, false_alarms), false_alarms
        )


def _fit_on_sets(predictor: Predictor, selected_sets: Sequence[RealVideos], false_alarms: float) -> ThresholdFit:
    scores, max_face_count = score_groups(predictor, selected_sets)
    if len(scores) < compute_min_group_count(false_alarms):
        raise UserError(
            f"only {len(scores):,} groups in --real have a detected face, "
            f"but {compute_min_group_count(false_alarms):,} are required; add more real videos"
        )
    value = compute_min_threshold(scores, false_alarms)
    if not value <= 1:
        raise UserError(
            f"too many real videos have fake probability 1, so no threshold meets --false-alarms {false_alarms:g}; "
            "check their labels, or raise --false-alarms"
        )
    threshold = DecisionThreshold(
        value=value,
        false_alarms=false_alarms,
        confidence=CONFIDENCE,
        real_videos=sum(reals.count_unique("video") for reals in selected_sets),
        real_groups=len(scores),
        shards=[reals.shards.manifest.fingerprint for reals in selected_sets],
        most_faces=max_face_count,
    )
    return ThresholdFit(threshold, np.concatenate([reals.shards.identities(reals.rows) for reals in selected_sets]))


@contextmanager
def open_real_videos(locations: Sequence[str | Path]) -> Iterator[list[RealVideos]]:
    """Yield the real videos of each location. In a location without labels, every video counts as real."""
    with ExitStack() as stack:
        sets = []
        for location in locations:
            directory = Path(location) if _is_media_directory(Path(location)) else None
            shards = (
                _shard_for_grouping(directory, Path(stack.enter_context(TemporaryDirectory())))
                if directory
                else ShardSet(location)
            )
            is_labeled = has_label(shards)
            is_real = shards.samples["label"] == REAL if is_labeled.any() else ~is_labeled
            sets.append(RealVideos(shards, np.flatnonzero(is_real), directory))
        yield sets


def _is_media_directory(path: Path) -> bool:
    return path.is_dir() and not (path / MANIFEST_FILENAME).exists() and not (path / WORK_DIRECTORY).exists()


def _shard_for_grouping(directory: Path, temporary_directory: Path) -> ShardSet:
    # With at most MAX_THREADS workers, no subprocess is started.
    options = ShardOptions(frames=GROUPING_FRAME_COUNT, workers=min(MAX_THREADS, count_usable_cores()))
    with create_progress_bar() as bar:
        task = bar.add_task("grouping", note="files")
        shards = build(
            directory,
            temporary_directory,
            options,
            lambda _, completed, total: bar.update(task, completed=completed, total=total),
        )
    if not all((directory / name).is_file() for name in shards.get_video_names(np.unique(shards.samples["video"]))):
        raise UserError(f"{directory} contains frames or archives; run `shard` on it, and pass the shards as --real")
    return shards


def score_groups(predictor: Predictor, sets: Sequence[RealVideos]) -> GroupScores:
    max_scores: dict[tuple[int, int], float] = {}
    max_face_count = 0
    with create_progress_bar() as bar:
        task = bar.add_task("threshold", total=sum(reals.count_unique("video") for reals in sets), note="real videos")
        for index, reals in enumerate(sets):
            for row, analyses in _run_first_passes(predictor, reals):
                group = index, int(reals.shards.samples["group"][row])
                for analysis in (candidate for candidate in analyses if candidate.face_count):
                    max_scores[group] = max(max_scores.get(group, 0), analysis.compute_max_score())
                    max_face_count = max(max_face_count, analysis.face_count)
                bar.advance(task)
    return GroupScores(np.array(list(max_scores.values())), max_face_count)


def _run_first_passes(predictor: Predictor, reals: RealVideos) -> Iterator[tuple[int, list[FileAnalysis]]]:
    """Yield, per video, one of its rows and the first-pass analysis for each input form that `predict` accepts."""
    shards, rows, directory = reals
    if directory is None:
        for video in predictor.score_videos(shards, rows):
            yield video.rows[0], _simulate_first_passes(shards, video, predictor.rule)
        return
    videos, first_indices = np.unique(shards.samples["video"][rows], return_index=True)
    for row, name in zip(rows[first_indices], shards.get_video_names(videos), strict=True):
        try:
            yield row, [predictor.run_first_pass(directory / name)]
        except (UnreadableInputError, OSError) as error:
            raise UserError(f"cannot read {directory / name} ({get_skip_reason(error)}); remove it") from error


def _simulate_first_passes(shards: ShardSet, video: ShardVideoScores, rule: DecisionRule) -> list[FileAnalysis]:
    """Return the analyses that `predict` would compute from the shards and from the source video."""
    timeline = video.build_timeline(shards)
    seconds = np.array([observation.frame for observation in timeline]) / MIN_FRAME_RATE
    timed_timeline = [
        timeline[index].model_copy(update={"seconds": seconds[index]}) for index in FrameSampler()(seconds)
    ]
    return [
        FileAnalysis({0: timeline}, rule),
        FileAnalysis(
            {0: timed_timeline}, rule, [timed_observation.seconds or 0.0 for timed_observation in timed_timeline]
        ),
    ]


def select_unseen_reals(
    sets: Sequence[RealVideos], seen_groups: SeenGroups, include_test_splits: bool = True
) -> Iterator[RealVideos]:
    """Yield the videos of `sets` whose groups are not in `seen_groups`. A group counts only in its first set.

    If `include_test_splits` is false, skip each test split that contains fakes.
    """
    seen_identities = np.concatenate([seen_groups.trained, seen_groups.validated])
    for shards, rows, directory in sets:
        usable = ~shards.shares_group(seen_identities)
        if not include_test_splits and _has_test_fakes(shards):
            usable &= is_in_split(shards, *(split for split in SPLITS if split != "test"))
        if len(unseen_rows := rows[usable[rows]]):
            yield RealVideos(shards, unseen_rows, directory)
            seen_identities = np.concatenate([seen_identities, shards.identities(unseen_rows)])


def _select_fitting_sets(sets: Sequence[RealVideos], seen_groups: SeenGroups, false_alarms: float) -> list[RealVideos]:
    for include_test_splits in (False, True):
        selected_sets = list(select_unseen_reals(sets, seen_groups, include_test_splits))
        if sum(reals.count_unique("group") for reals in selected_sets) >= compute_min_group_count(false_alarms):
            break
    else:
        raise UserError(_describe_too_few_groups(sets, selected_sets, false_alarms))
    for reals in selected_sets:
        if not has_label(reals.shards).any():
            print_warning(f"{reals.name} has no labels, so all its videos are treated as real")
        if _has_test_fakes(reals.shards) and is_in_split(reals.shards, "test")[reals.rows].any():
            print_warning(
                f"fitting the threshold requires the test split of {reals.name}, so `evaluate` on the export excludes "
                "those groups; evaluate it on another set"
            )
    return selected_sets


def _describe_too_few_groups(sets: Sequence[RealVideos], selected_sets: list[RealVideos], false_alarms: float) -> str:
    total_count = sum(reals.count_unique("video") for reals in sets)
    video_count, group_count = (
        sum(reals.count_unique(column) for reals in selected_sets) for column in ("video", "group")
    )
    remedy = "add real videos"
    if group_count:
        min_rate = math.ceil(1e4 * (1 - (1 - CONFIDENCE) ** (1 / group_count))) / 1e4
        remedy += f", or pass --false-alarms {min_rate:g} or more"
    return (
        f"a bound of {100 * false_alarms:g}% false alarms needs {compute_min_group_count(false_alarms):,} real videos "
        f"from distinct unseen groups; --real has {total_count:,} real videos, of which "
        f"{video_count:,} in {group_count:,} groups are unseen by the model; {remedy}"
    )


def _has_test_fakes(shards: ShardSet) -> bool:
    return bool((shards.samples["label"][is_in_split(shards, "test")] == FAKE).any())
