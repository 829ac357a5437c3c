"""One rule for any amount of knowledge about a pool: from no labels to all of them. See docs/method.md."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from faceshards.shardset import UNLABELED
from faceshards.store.manifest import FAKE, REAL
from supcon_mpl.adaptation.analysis.domain_shift import ShiftEstimator
from supcon_mpl.adaptation.analysis.held_out import check_held_out
from supcon_mpl.adaptation.analysis.memory import RememberedClass, compute_generator_aucs
from supcon_mpl.adaptation.analysis.pool_analysis import MIN_GROUPS, PoolAnalysis, PoolVerdict, analyze_pool
from supcon_mpl.adaptation.analysis.residual import fit_residual
from supcon_mpl.adaptation.analysis.self_training import train_against_trusted, train_without_reference
from supcon_mpl.adaptation.analysis.update_fitting import RealVideos, UpdateFitter, WhitenedUpdate, fit_gate
from supcon_mpl.adaptation.analysis.video_features import PoolScore, PoolVideos
from supcon_mpl.config.schema import PoolConfig
from supcon_mpl.models.statistics import ClassInfo, ClassSample, FeatureStatistics, unpack_symmetric_matrix
from supcon_mpl.models.store import HeldOutCheck
from supcon_mpl.probing.feature_cache import PLAIN_VIEW
from supcon_mpl.probing.ridge import LinearClassifier, WeightedMoments, Whitening
from supcon_mpl.training.statistics import MAX_VIDEOS_PER_CLASS

UNIT_RIDGE_WIDTH, MIN_RIDGE = 3072, 0.03
"""Features of width `UNIT_RIDGE_WIDTH` get a ridge of 1, and narrower ones proportionally less."""
POSTERIOR_PRIOR, POSTERIOR_PRIOR_STD = np.array([2.0, -2.0]), np.array([1.0, 2.0])
"""The prior of the slope and the bias that map a standardized score to the log odds of fake."""


def get_labeled_moments(statistics: FeatureStatistics) -> WeightedMoments:
    std = statistics.std
    covariance = unpack_symmetric_matrix(statistics.correlations, len(std)) * std * std[:, None]
    return WeightedMoments.from_covariance(statistics.mean, covariance, statistics.video_count.item())


@dataclass(frozen=True)
class PoolResult:
    verdict: PoolVerdict
    fake_fraction: float | None
    videos: PoolVideos
    fake_probabilities: np.ndarray
    ranking_scores: np.ndarray
    """The best available held-out scores of `videos`, by which videos are suggested for labeling."""
    check: HeldOutCheck | None = None
    update: WhitenedUpdate | None = None

    @property
    def has_fakes(self) -> bool:
        return self.verdict == PoolVerdict.FAKES or bool((self.videos.labels == FAKE).any())


class PoolLearner:
    def __init__(
        self,
        videos: PoolVideos,
        moments: WeightedMoments,
        statistics: FeatureStatistics,
        compute_margins: Callable[[Tensor], np.ndarray],
        threshold: float,
        settings: PoolConfig,
        seed: int,
    ) -> None:
        """Whiten the raw features of `videos` by `moments`, which cover the labeled faces and those of `videos`.

        `compute_margins` applies the current head to raw features. At the margin `threshold`, it predicts fake.
        """
        width = len(statistics.mean)
        self._ridge = settings.ridge or np.clip(width / UNIT_RIDGE_WIDTH, MIN_RIDGE, 1)
        self._whitening = moments.compute_whitening(self._ridge)
        whiten = self._whitening.whiten_features
        self._raw_features, self._statistics = videos.features, statistics
        self._threshold, self._settings, self._seed = threshold, settings, seed
        self.videos = replace(videos, features=whiten(videos.features))
        self.classes = [
            RememberedClass(
                replace(sample, features=whiten(sample.features)),
                compute_margins(sample.features[:, PLAIN_VIEW]),
            )
            for sample in statistics.classes
        ]
        self._generator_shifts, self._fold_shifts = (
            whiten(self._whitening.mean + shifts) for shifts in (statistics.generator_shifts, statistics.fold_shifts)
        )
        self._shift_estimator = ShiftEstimator(
            self._fold_shifts.mean(0), self._whitening.factor / statistics.std[:, None]
        )

    def learn_pool(self, labels: np.ndarray) -> PoolResult:
        """Return the update, if any, for `labels`, which has a label or UNLABELED for each of the videos."""
        videos = replace(self.videos, labels=labels)
        samples = [entry.sample for entry in self.classes]
        analysis = analyze_pool(videos, samples, self._fold_shifts, self._shift_estimator, self._seed)
        same_source, other_sources = self._split_classes_by_source(videos, analysis)
        # The old margin is kept wherever it detects generators of this source, and is otherwise replaced.
        keeps_margin = bool(analysis.score) or any(entry.sample.info.is_fake for entry in same_source)
        score = analysis.score
        if not score and not same_source and len(np.unique(videos.groups)) >= MIN_GROUPS:
            score = self._new_source_score
        if not analysis.score and analysis.verdict != PoolVerdict.OTHER_CAMERA:
            analysis = self._compare_with_trusted(videos, score or PoolScore.from_margins(videos)) or analysis
            score = analysis.score or score
        scores = [score] if score else []
        has_reals, has_fakes = ((labels == label).any() for label in (REAL, FAKE))
        # Labels of one class say less than the unlabeled videos do, and real ones alone cannot add to a kept margin.
        if (has_fakes and (has_reals or not analysis.score)) or (has_reals and not (score or keeps_margin)):
            scores.insert(0, fit_residual(videos, score or PoolScore.from_margins(videos), self._generator_shifts))
        ranking_scores = scores[0].held_out if scores else videos.margins
        if analysis.verdict == PoolVerdict.PART_DIFFERS and not scores:
            ranking_scores = analysis.fake_probabilities
        fake_probabilities = analysis.fake_probabilities if analysis.score else _fit_posterior(videos, ranking_scores)
        result = PoolResult(analysis.verdict, analysis.fake_fraction, videos, fake_probabilities, ranking_scores)
        if not scores:
            return result
        pool_weight = self._settings.weight if keeps_margin else None
        gate, has_known_classes = fit_gate(videos, other_sources), bool(analysis.score) or has_reals or has_fakes
        fitter = UpdateFitter(videos, self.classes, gate, self._threshold, pool_weight, has_known_classes)
        rejection = replace(result, verdict=PoolVerdict.HARMS)
        for score in scores:
            reals = _select_real_videos(result, score, same_source if keeps_margin else [])
            if update := fitter.fit_update(score, reals, fake_probabilities):
                check = check_held_out(videos, update.compute_held_out_margins(videos))
                if not check or check.after >= check.before:
                    return replace(result, check=check, update=update)
                rejection = replace(result, verdict=PoolVerdict.WORSE, check=rejection.check or check)
        return rejection

    def _split_classes_by_source(
        self, videos: PoolVideos, analysis: PoolAnalysis
    ) -> tuple[list[RememberedClass], list[RememberedClass]]:
        """Return the remembered classes whose real videos resemble those of the pool, and the others."""
        fake_probabilities = analysis.fake_probabilities
        if analysis.verdict in (PoolVerdict.ALL_DIFFERS, PoolVerdict.NOTHING):
            fake_probabilities = videos.apply_labels(np.zeros(len(videos)))
        same_source: list[RememberedClass] = []
        other_sources: list[RememberedClass] = []
        for pool_number in sorted({entry.sample.info.pool_number for entry in self.classes}):
            members = [entry for entry in self.classes if entry.sample.info.pool_number == pool_number]
            reals = [entry.sample for entry in members if not entry.sample.info.is_fake]
            is_other = reals and self._shift_estimator.find_distant_parts(videos, fake_probabilities, reals)[0]
            (other_sources if is_other else same_source).extend(members)
        return same_source, other_sources

    @cached_property
    def _new_source_score(self) -> PoolScore:
        """Fitted under the labeled faces' whitening alone: the pool's would suppress the direction of its fakes."""
        whitening = get_labeled_moments(self._statistics).compute_whitening(self._ridge)
        videos = replace(self.videos, features=whitening.whiten_features(self._raw_features))
        shifts = whitening.whiten_features(whitening.mean + self._statistics.generator_shifts)
        score = train_without_reference(videos, shifts, whitening)
        raw = _convert_to_raw(score.classifier, whitening)
        return replace(
            score, classifier=LinearClassifier(self._whitening.whiten_weights(raw), raw(self._whitening.mean))
        )

    def _compare_with_trusted(self, videos: PoolVideos, score: PoolScore) -> PoolAnalysis | None:
        pool, trusted = videos[~videos.is_trusted], videos[videos.is_trusted]
        if min(len(np.unique(part.groups)) for part in (pool, trusted)) < MIN_GROUPS:
            return None
        if not (analysis := train_against_trusted(videos, score)):
            return None
        reals = ClassSample(ClassInfo(name="real"), trusted.features[:, None], torch.zeros(len(trusted)))
        distant_parts = self._shift_estimator.find_distant_parts(
            pool, analysis.fake_probabilities[~videos.is_trusted], [reals]
        )
        return None if distant_parts[0] else analysis

    def convert_to_raw(self, update: WhitenedUpdate) -> LinearClassifier:
        """Return the gate and the score's linear part as the two columns of one classifier of raw features."""
        parts = [_convert_to_raw(part, self._whitening) for part in (update.gate, update.score.classifier)]
        return LinearClassifier(
            torch.stack([part.weights for part in parts], 1), torch.stack([part.bias for part in parts])
        )

    def remember_pool(self, result: PoolResult, pool_number: int) -> FeatureStatistics:
        """Return the statistics with the classes of this pool, and each generator's highest AUC so far."""
        update, videos, classes = result.update, result.videos, list(self._statistics.classes)
        assert update
        for get_margins in (lambda entry: entry.margins, update.update_class):
            for index, auc in compute_generator_aucs(self.classes, get_margins).items():
                info = classes[index].info
                classes[index] = replace(
                    classes[index], info=info.model_copy(update={"best_auc": max(auc, info.best_auc)})
                )
        rng = np.random.default_rng(self._seed)
        is_fake = (result.fake_probabilities > 0.5) & result.has_fakes
        # These videos score better than others like them would, so each class is moved to its mean held-out score.
        optimism = update.score.compute_scores(videos.margins, videos.features) - update.score.held_out
        weights = update.score.classifier.weights
        direction = self._whitening.factor @ weights / weights.square().sum().clamp(min=1e-12)
        for info, mask in (
            (ClassInfo(name="real"), ~is_fake),
            (ClassInfo(name=f"pool {pool_number}", is_fake=True), is_fake),
            (ClassInfo(name="real", is_reference=True), videos.is_trusted),
        ):
            if len(indices := rng.permutation(np.flatnonzero(mask))[:MAX_VIDEOS_PER_CLASS]):
                features = self._raw_features[indices] - optimism[indices].mean().item() * direction
                classes.append(
                    ClassSample.from_videos(info.model_copy(update={"pool_number": pool_number}), features[:, None])
                )
        return replace(self._statistics, classes=[sample for sample in classes if len(sample.features)])


def _convert_to_raw(classifier: LinearClassifier, whitening: Whitening) -> LinearClassifier:
    raw = whitening.create_classifier(classifier.weights, torch.zeros_like(classifier.weights))
    return LinearClassifier(raw.weights, raw.bias + classifier.bias)


def _fit_posterior(videos: PoolVideos, scores: np.ndarray) -> np.ndarray:
    """Return each video's probability of fake, by a logistic regression of the pool's labels on `scores`."""
    inputs = np.c_[(scores - scores.mean()) / (scores.std() or 1), np.ones(len(scores))]
    is_labeled = (videos.labels != UNLABELED) & ~videos.is_trusted

    def compute_loss(parameters: np.ndarray) -> float:
        log_odds = inputs[is_labeled] @ parameters
        penalty = np.square((parameters - POSTERIOR_PRIOR) / POSTERIOR_PRIOR_STD).sum() / 2
        return (np.logaddexp(0, log_odds) - videos.labels[is_labeled] * log_odds).sum() + penalty

    return videos.apply_labels(expit(inputs @ minimize(compute_loss, POSTERIOR_PRIOR).x))


def _select_real_videos(result: PoolResult, score: PoolScore, same_source: list[RememberedClass]) -> RealVideos:
    """Return the most reliable real videos of the pool's source: remembered, trusted, or else estimated."""
    videos = result.videos
    remembered = [entry for entry in same_source if not (entry.sample.info.is_fake or entry.sample.info.is_reference)]
    if remembered:
        features = torch.cat([entry.sample.features[:, PLAIN_VIEW] for entry in remembered])
        margins = np.concatenate([entry.margins for entry in remembered])
        return RealVideos(features, margins, score.compute_scores(margins, features), np.ones(len(margins)))
    weights = 1 - result.fake_probabilities * result.has_fakes
    if videos.is_trusted.sum() >= MIN_GROUPS:
        weights = videos.is_trusted.astype(float)
    return RealVideos(videos.features, videos.margins, score.held_out, weights + 1e-12)
