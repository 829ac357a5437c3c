"""A model on Gaussian features with known labels, for tests of the rule of `adapt`."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from faceshards.shardset import UNLABELED
from supcon_mpl.adaptation.analysis.learner import PoolLearner, get_labeled_moments
from supcon_mpl.adaptation.analysis.video_features import PoolVideos
from supcon_mpl.config.schema import PoolConfig
from supcon_mpl.models.statistics import FOLD_COUNT, ClassInfo, ClassSample, FeatureStatistics, pack_symmetric_matrix
from supcon_mpl.models.updates import HeadUpdate
from supcon_mpl.probing.ridge import WeightedMoments

WIDTH = 200
SHIFTS = 5 * torch.eye(WIDTH)
"""One row per generator. The model knows the first two."""
KNOWN_COUNT, THRESHOLD = 2, 2.5
NO_SHIFT = torch.zeros(WIDTH)
CAMERA_SHIFT, BLUR_SHIFT = (
    size * torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed)) for seed, size in enumerate((0.7, 0.3))
)


def draw_features(count, shift):
    return torch.randn(count, WIDTH) + shift


def compute_moments(features, origin):
    return WeightedMoments.from_features(features, torch.zeros(len(features)), torch.ones(len(features)), origin)


class GaussianModel:
    """A mixture head for the known generators, its updates and its statistics. It keeps nothing of a pool."""

    def __init__(self, seed=0, validation_shift=NO_SHIFT):
        torch.manual_seed(seed)
        reals, fakes = draw_features(400, 0), [draw_features(200, shift) for shift in SHIFTS[:KNOWN_COUNT]]
        self.updates, self.seed = [], seed
        folds, all_fakes = torch.arange(400) % FOLD_COUNT, torch.cat(fakes)
        plain = torch.cat([reals, all_fakes])
        both_views = torch.cat([plain, plain + BLUR_SHIFT])
        classes = [
            ClassSample.from_videos(
                ClassInfo(name="real", is_reference=True), torch.stack([reals, reals + BLUR_SHIFT], 1), folds
            ),
            ClassSample.from_videos(ClassInfo(name="real"), draw_features(300, validation_shift)[:, None]),
            *(
                ClassSample.from_videos(ClassInfo(name=str(index), is_fake=True), draw_features(200, shift)[:, None])
                for index, shift in enumerate(SHIFTS[:KNOWN_COUNT])
            ),
        ]
        self.statistics = FeatureStatistics(
            mean=both_views.mean(0),
            std=both_views.std(0),
            correlations=pack_symmetric_matrix(both_views.T.corrcoef()),
            video_count=torch.tensor(len(plain)),
            generator_shifts=torch.stack([rows.mean(0) for rows in fakes]) - reals.mean(0),
            fold_shifts=torch.stack([(all_fakes - reals)[folds == fold].mean(0) for fold in range(FOLD_COUNT)]),
            classes=classes,
        )

    def compute_margins(self, features):
        margins = features[:, :KNOWN_COUNT].logsumexp(1)
        for update in self.updates:
            margins = update.update_margins(margins, features)
        return margins.double().numpy()

    def create_learner(self, *parts, trusted=NO_SHIFT[None][:0]):
        """Return a learner and its labels, for a pool of `parts`, each a (count, shift, label) tuple."""
        features = torch.cat([*(draw_features(count, shift) for count, shift, _ in parts), trusted])
        labels = np.concatenate([*(np.full(count, label) for count, _, label in parts), np.zeros(len(trusted), int)])
        indices = np.arange(len(labels))
        videos = PoolVideos(features, self.compute_margins(features), indices, indices[::-1] < len(trusted), labels)
        moments = get_labeled_moments(self.statistics) + compute_moments(features, self.statistics.mean)
        learner = PoolLearner(
            videos, moments, self.statistics, self.compute_margins, THRESHOLD, PoolConfig(), self.seed
        )
        return learner, labels

    def adapt(self, *parts, **options):
        learner, labels = self.create_learner(*parts, **options)
        result = learner.learn_pool(labels)
        if result.update:
            classifiers = learner.convert_to_raw(result.update)
            self.statistics = learner.remember_pool(result, len(self.updates) + 1)
            self.updates.append(HeadUpdate(classifiers.weights.T, classifiers.bias, result.update.coefficients))
        return result

    def score_test_faces(self, shift):
        """Score the same 3,000 faces at every call, so that differences are paired."""
        seed = int(shift.abs().sum() * 1000)
        return self.compute_margins(torch.randn(3000, WIDTH, generator=torch.Generator().manual_seed(seed)) + shift)

    def compute_auc(self, shift, source=NO_SHIFT):
        scores = np.r_[self.score_test_faces(source), self.score_test_faces(source + shift)]
        return roc_auc_score(np.repeat([0, 1], 3000), scores)

    def compute_false_positive_rate(self, source=NO_SHIFT):
        return (self.score_test_faces(source) >= THRESHOLD).mean()


def create_unlabeled_parts(real_count, fake_count, shift, source=NO_SHIFT):
    return (real_count, source, UNLABELED), (fake_count, source + shift, UNLABELED)
