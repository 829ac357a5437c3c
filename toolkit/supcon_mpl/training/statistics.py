"""Summarize a run's labeled data as the feature statistics that its model carries, for `adapt`."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.statistics import (
    FOLD_COUNT,
    MIN_MIXED_ROWS,
    ClassInfo,
    ClassSample,
    FeatureStatistics,
    pack_symmetric_matrix,
)
from supcon_mpl.probing.feature_cache import EXACT_VIEW, PLAIN_VIEW, FeatureCache
from supcon_mpl.probing.mixture import assign_classifiers
from supcon_mpl.probing.ridge import assign_group_folds
from supcon_mpl.probing.video_features import (
    VideoFeatureReader,
    group_by_video,
    limit_frames,
)
from supcon_mpl.training.validation import can_validate

MIN_FACES, MAX_FACES, MAX_VIEWS = 64, 8192, 2
MAX_REFERENCE_VIDEOS, MAX_VIDEOS_PER_CLASS = 1024, 256
MAX_CLUSTERS, VIDEOS_PER_CLUSTER = 4, 100


def compute_statistics(
    cache: FeatureCache,
    labeled: Samples,
    validation: Samples,
    view_count: int,
    distributed: DistributedContext,
    max_faces: int = MAX_FACES,
) -> FeatureStatistics | None:
    """Return the statistics of up to `max_faces` of `labeled` and of `validation`, or None if they lack a class.

    Every rank must call this.
    """
    labeled = _select_groups(labeled, max_faces)
    if not can_validate(labeled):
        return None
    validation = validation[:max_faces]
    reader = VideoFeatureReader(cache, distributed.is_main)
    features = reader.read_videos(labeled, range(min(view_count, MAX_VIEWS)))
    validation_features = reader.read_videos(validation, [EXACT_VIEW], updates_moments=False)

    def summarize_features() -> FeatureStatistics:
        assert reader.moments
        videos, std = group_by_video(labeled)[0], reader.moments.std
        means, classifier_indices = features.mean(1), assign_classifiers(videos)
        is_real, folds = classifier_indices < 0, assign_group_folds(videos.get_group_ids(), 0, FOLD_COUNT)
        real_mean, fake_mean = means[is_real].mean(0), means[~is_real].mean(0)

        def compute_fold_mean(mask: np.ndarray, class_mean: Tensor) -> Tensor:
            return means[mask].mean(0) if mask.any() else class_mean

        fold_shifts = [
            compute_fold_mean(~is_real & (folds == fold), fake_mean)
            - compute_fold_mean(is_real & (folds == fold), real_mean)
            for fold in range(FOLD_COUNT)
        ]
        generator_means = [means[classifier_indices == index].mean(0) for index in range(classifier_indices.max() + 1)]
        classes = [
            *_summarize_references(videos, features, folds),
            *_summarize_classes((group_by_video(validation)[0], validation_features), (videos, features[:, :1])),
        ]
        return FeatureStatistics(
            mean=reader.moments.mean,
            std=std,
            correlations=pack_symmetric_matrix(reader.moments.compute_covariance()[:-1, :-1] / std / std[:, None]),
            video_count=torch.tensor(len(videos)),
            generator_shifts=torch.stack(generator_means) - real_mean,
            fold_shifts=torch.stack(fold_shifts),
            classes=[sample for sample in classes if len(sample.features)],
        )

    return distributed.run_on_rank_zero(summarize_features)


def _select_groups(samples: Samples, max_faces: int) -> Samples:
    """Return `max_faces` of `samples`, by whole groups, so that a fake keeps its original."""
    samples = limit_frames(samples)
    group_ranks = assign_group_folds(samples.get_group_ids(), 0, len(samples))
    labels, is_selected = samples.get_column("label"), np.zeros(len(samples), bool)
    for label in (REAL, FAKE):  # each class gets its fraction, even if a few groups hold all of it
        indices = np.flatnonzero(labels == label)
        count = max(len(indices) * max_faces // len(samples), max_faces // 8)
        is_selected[indices[np.argsort(group_ranks[indices], kind="stable")][:count]] = True
    return samples[is_selected]


def _summarize_references(videos: Samples, features: Tensor, folds: np.ndarray) -> Iterator[ClassSample]:
    """Yield real videos by shard set and k-means cluster, since a large set may mix cameras."""
    indices = np.flatnonzero(videos.get_column("label") == REAL)
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:MAX_REFERENCE_VIDEOS])
    for set_index in np.unique(videos.set_indices[indices]):
        members = indices[videos.set_indices[indices] == set_index]
        clusters = np.zeros(len(members), int)
        if (cluster_count := min(MAX_CLUSTERS, len(members) // VIDEOS_PER_CLUSTER)) > 1:
            clusters = kmeans2(features[members, PLAIN_VIEW].numpy(), cluster_count, minit="++", seed=0)[1]
        for cluster in np.unique(clusters):
            rows = members[clusters == cluster]
            videos_per_group = len(rows) / len(np.unique(videos.get_group_ids()[rows]))
            yield ClassSample.from_videos(
                ClassInfo(name="real", is_reference=True, videos_per_group=videos_per_group),
                features[rows],
                torch.from_numpy(folds[rows]),
            )


def _summarize_classes(*splits: tuple[Samples, Tensor]) -> Iterator[ClassSample]:
    """Return the real videos and each generator's, from the first of `splits` that has enough of them."""
    samples: dict[tuple[bool, str], ClassSample] = {}
    for videos, features in splits:
        is_fake = videos.get_column("label") == FAKE
        names = np.where(is_fake, np.take(*videos.get_domains()), "real")
        for key in set(zip(is_fake.tolist(), names.tolist(), strict=True)) - samples.keys():
            indices = np.flatnonzero((is_fake == key[0]) & (names == key[1]))[:MAX_VIDEOS_PER_CLASS]
            if len(indices) >= MIN_MIXED_ROWS:
                samples[key] = ClassSample.from_videos(ClassInfo(name=key[1], is_fake=key[0]), features[indices])
    return (samples[key] for key in sorted(samples))
