"""Learn one pool: read its features, apply the rule, and append the resulting update to a copy of the head."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.adaptation.analysis.learner import PoolLearner, PoolResult, get_labeled_moments
from supcon_mpl.adaptation.analysis.pool_analysis import PoolVerdict
from supcon_mpl.adaptation.analysis.suggestions import SUGGESTION_COUNT, suggest_videos
from supcon_mpl.adaptation.analysis.video_features import PoolVideos
from supcon_mpl.adaptation.pool_inputs import PoolInputs
from supcon_mpl.adaptation.record import PoolRecord
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.evaluation.scoring import compute_margins_from_cache
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.statistics import ClassSample, FeatureStatistics, LabelHistory
from supcon_mpl.models.updates import HeadUpdate
from supcon_mpl.probing.feature_cache import PLAIN_VIEW, FeatureCache
from supcon_mpl.probing.probe import convert_to_head_input
from supcon_mpl.probing.video_features import (
    VideoFeatureReader,
    count_earlier_occurrences,
    group_by_video,
    limit_frames,
)

MAX_ANALYZED_VIDEOS, MAX_TRUSTED_VIDEOS, MAX_VIDEOS_PER_GROUP = 8192, 2048, 256
"""A larger pool is learned from a random sample, which includes its labeled videos."""
MAX_UPDATES = 240


@dataclass(frozen=True)
class LearnedPool:
    head: Detector
    """The head network with this pool's update, if there is one."""
    statistics: FeatureStatistics
    record: PoolRecord
    fake_probabilities: np.ndarray
    """For each video of the pool, its soft label, or NaN if it must not be trained on."""
    suggested_indices: np.ndarray
    replaces_update: bool
    """Whether the head's last update was from an earlier round on the same pool, and was removed."""


@torch.no_grad()
def compute_margins(head: Detector, raw_features: Tensor) -> np.ndarray:
    return head(raw_features.to(head.device)).diff()[:, 0].double().cpu().numpy()


def learn_pool(
    cache: FeatureCache,
    statistics: FeatureStatistics,
    threshold: float,
    inputs: PoolInputs,
    config: Config,
    distributed: DistributedContext,
) -> LearnedPool:
    """Adapt the head of `cache.detector`, whose threshold is the margin `threshold`. Every rank must call this."""
    head, history = deepcopy(cache.detector.get_head()), statistics.history
    updates, earlier_references = head.classifier.updates.list_updates(), []
    if history.fingerprint != inputs.fingerprint:
        history = LabelHistory(fingerprint=inputs.fingerprint)
    if history.has_update:
        last_classes = [sample for sample in statistics.classes if sample.info.pool_number == len(updates)]
        earlier_references = [sample for sample in last_classes if sample.info.is_reference]
        classes = [sample for sample in statistics.classes if sample.info.pool_number != len(updates)]
        statistics, updates = replace(statistics, classes=classes), updates[:-1]
        head.classifier.updates.set_updates(updates)
    if len(updates) >= MAX_UPDATES:
        raise UserError(f"the model has learned {len(updates)} pools, which is the limit; train a new one")

    first_samples, video_indices = group_by_video(inputs.pool)
    video_ids = first_samples.get_video_ids().tolist()
    user_labels = history.labels | inputs.labels
    labels = np.array([user_labels.get(video_id, UNLABELED) for video_id in video_ids], int)
    analyzed = _sample_videos(first_samples.get_group_ids(), labels != UNLABELED, MAX_ANALYZED_VIDEOS, config.seed)
    reader = VideoFeatureReader(cache, distributed.is_main, get_labeled_moments(statistics))
    parts = [_read_videos(reader, cache, head, inputs.pool[np.isin(video_indices, analyzed)], False)]
    parts[0] = replace(parts[0], labels=labels[analyzed])
    if inputs.trusted:
        trusted_videos, trusted_indices = group_by_video(inputs.trusted)
        groups = trusted_videos.get_group_ids()
        sampled = _sample_videos(groups, np.zeros(len(groups), bool), MAX_TRUSTED_VIDEOS, config.seed)
        parts.append(_read_videos(reader, cache, head, inputs.trusted[np.isin(trusted_indices, sampled)], True))
    else:
        parts += [_convert_reference(sample, head) for sample in earlier_references]

    def apply_rule() -> LearnedPool:
        assert reader.moments
        learner = PoolLearner(
            _concatenate_videos(parts), reader.moments, statistics, lambda features: compute_margins(head, features),
            threshold, config.pool, config.seed,
        )  # fmt: skip
        result = _learn_in_rounds(learner, first_samples.get_column("label")[analyzed], config)
        new_statistics = statistics
        if result.update:
            weight, bias = convert_to_head_input(head, learner.convert_to_raw(result.update))
            new_statistics = learner.remember_pool(result, len(updates) + 1)
            head.classifier.updates.set_updates([*updates, HeadUpdate(weight, bias, result.update.coefficients)])
        analyzed_ids, earlier_ids = np.take(video_ids, analyzed), {*history.suggested, *inputs.listed_videos}
        excluded_indices = np.flatnonzero(np.isin(analyzed_ids, list(earlier_ids)))
        suggested_indices = analyzed[suggest_videos(result, SUGGESTION_COUNT, excluded_indices.tolist())]
        new_history = LabelHistory(
            fingerprint=inputs.fingerprint,
            labels=user_labels,
            suggested=sorted({*earlier_ids, *np.take(video_ids, suggested_indices).tolist()}),
            has_update=result.update is not None,
        )
        fake_probabilities = np.full(len(video_ids), np.nan)
        is_trained_on = (result.verdict == PoolVerdict.FAKES) | (result.videos.labels != UNLABELED)
        fake_probabilities[analyzed] = np.where(is_trained_on, result.fake_probabilities, np.nan)[: len(analyzed)]
        return LearnedPool(
            head, replace(new_statistics, history=new_history), _create_record(result, len(video_ids)),
            fake_probabilities, suggested_indices, history.has_update,
        )  # fmt: skip

    return distributed.run_on_rank_zero(apply_rule)


def _sample_videos(groups: np.ndarray, is_labeled: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return the sorted indices of up to `max_count` random videos, the labeled ones first."""
    order = np.argsort(np.random.default_rng(seed).random(len(groups)) - is_labeled)
    return np.sort(order[count_earlier_occurrences(groups[order]) < MAX_VIDEOS_PER_GROUP][:max_count])


def _read_videos(
    reader: VideoFeatureReader, cache: FeatureCache, head: Detector, samples: Samples, is_trusted: bool
) -> PoolVideos:
    samples = limit_frames(samples)
    first_samples, video_indices = group_by_video(samples)
    features = reader.read_videos(samples)[:, PLAIN_VIEW]
    margins = compute_margins_from_cache(head, samples, cache, view=PLAIN_VIEW)[0]
    # Derived from the fingerprint, so that a group among both the pool and the trusted videos has one ID.
    set_ids = np.array([int(shards.manifest.fingerprint[:7], 16) for shards in samples.sets])
    return PoolVideos(
        features,
        np.bincount(video_indices, margins) / np.bincount(video_indices),
        (set_ids[first_samples.set_indices] << 32) + first_samples.get_column("group"),
        np.full(len(features), is_trusted),
        np.full(len(features), REAL if is_trusted else UNLABELED),
    )


def _convert_reference(sample: ClassSample, head: Detector) -> PoolVideos:
    """Return the trusted videos of an earlier round, from their remembered statistics."""
    features, count = sample.features[:, PLAIN_VIEW], len(sample.features)
    return PoolVideos(
        features, compute_margins(head, features), np.arange(count), np.ones(count, bool), np.full(count, REAL)
    )


def _concatenate_videos(parts: Sequence[PoolVideos]) -> PoolVideos:
    features, *columns = zip(*(vars(part).values() for part in parts), strict=True)
    return PoolVideos(torch.cat(features), *map(np.concatenate, columns))


def _learn_in_rounds(learner: PoolLearner, hidden_labels: np.ndarray, config: Config) -> PoolResult:
    """Learn the pool. In experiments, first reveal `pool.reveal` of its `hidden_labels`, as a user would in rounds."""
    labels, remaining_count = learner.videos.labels.copy(), config.pool.reveal
    if config.pool.choice == "random" or remaining_count >= len(hidden_labels):
        indices = np.random.default_rng(config.seed).permutation(len(hidden_labels))[:remaining_count]
        labels[indices], remaining_count = hidden_labels[indices], 0
    for start in range(0, remaining_count, SUGGESTION_COUNT):
        indices = suggest_videos(learner.learn_pool(labels), min(SUGGESTION_COUNT, remaining_count - start))
        labels[indices] = hidden_labels[indices]
    return learner.learn_pool(labels)


def _create_record(result: PoolResult, video_count: int) -> PoolRecord:
    labels = result.videos.labels[~result.videos.is_trusted]
    return PoolRecord(
        verdict=result.verdict,
        share=result.fake_fraction if result.verdict == PoolVerdict.FAKES else None,
        videos=video_count,
        labels=int((labels != UNLABELED).sum()),
        labeled_fakes=int((labels == FAKE).sum()),
        trusted_videos=int(result.videos.is_trusted.sum()),
        learnt=result.update is not None,
        check=result.check,
    )
