"""Scoring of face crops, from memory or from shards."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from faceshards.ranks import count_usable_cores
from faceshards.shardset import ShardSet
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.loading.opencv_reader import decode_jpegs
from supcon_mpl.data.selection.framing import MAX_SHIFT_FRACTION, apply_framing
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms.augment import compute_decoded_size, create_plain_view
from supcon_mpl.distributed.hardware import choose_device, limit_threads
from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.inference.prediction import FaceObservation
from supcon_mpl.models.store import load_model

FACES_PER_BATCH = 32


class ShardVideoScores(NamedTuple):
    """The scores of one video in a shard set, in frame order."""

    rows: np.ndarray
    probabilities: np.ndarray
    adapted: np.ndarray

    def build_timeline(self, shards: ShardSet) -> list[FaceObservation]:
        """Return one observation per frame. Shards store one face per frame, without its timestamp or box."""
        box, frames = (0, 0, shards.manifest.size, shards.manifest.size), shards.samples["frame"][self.rows]
        return [
            FaceObservation(frame=frame, seconds=None, box=box, fake_probability=score, adapted=adapted)
            for frame, score, adapted in zip(
                frames.tolist(), self.probabilities.tolist(), self.adapted.tolist(), strict=True
            )
        ]


class FaceScorer:
    def __init__(self, path: Path, ost: OstOptions | None = None) -> None:
        limit_threads(count_usable_cores())
        self.model, self.device = load_model(path), choose_device(0)
        prepare_for_inference(self.model.detector, self.model.settings.size, self.device)
        self._adapter = OstAdapter.from_model(self.model, path, ost) if ost else None

    def decode_jpegs(self, jpegs: Iterable[bytes]) -> Tensor:
        """Decode `jpegs` to the input of `compute_probabilities` and of the ONNX model."""
        return decode_jpegs(list(jpegs), compute_decoded_size(self.model.settings.size)).float()

    @torch.no_grad()
    def compute_probabilities(self, pixels: Tensor) -> np.ndarray:
        margins = self.model.detector(create_plain_view(pixels.to(self.device), self.model.settings.size)).diff()[:, 0]
        return self.model.settings.calibration.compute_probabilities(margins.double().cpu().numpy())

    def score_batch(self, pixels: Tensor, landmarks: np.ndarray, seeds: Sequence[int]) -> list[tuple[float, bool]]:
        """Return each face's fake probability, and whether OST adapted the model to that face."""
        scores, adapted = self.compute_probabilities(pixels), np.zeros(len(pixels), bool)
        if self._adapter:
            adapted = self._adapter.adapt_scores(
                scores, create_plain_view(pixels, self.model.settings.size), landmarks, seeds
            )
        return list(zip(scores.tolist(), adapted.tolist(), strict=True))

    def reframe_samples(self, shards: ShardSet, rows: np.ndarray) -> Samples:
        samples, settings = Samples.from_sets([(shards, rows)]), self.model.settings
        if not settings.crop.framing and shards.manifest.fingerprint in settings.shards:
            return samples  # older models trained on the full crops
        return apply_framing(samples, settings.crop, MAX_SHIFT_FRACTION)

    def score_videos(self, shards: ShardSet, rows: np.ndarray) -> Iterator[ShardVideoScores]:
        """Yield the scores of each video in `rows` as soon as they are computed."""
        rows = rows[np.lexsort((shards.samples["frame"][rows], shards.samples["video"][rows]))]
        faces = zip(rows, self._score_samples(self.reframe_samples(shards, rows)), strict=True)
        for _, video in groupby(faces, lambda face: shards.samples["video"][face[0]]):
            yield ShardVideoScores(*map(np.array, zip(*((row, *result) for row, result in video), strict=True)))

    def _score_samples(self, samples: Samples) -> Iterator[tuple[float, bool]]:
        with closing(FaceLoader(self.model.settings.size, self.device, torch.get_num_threads())) as loader:
            for batch_index, faces in enumerate(loader.iter_sequential_batches(samples, FACES_PER_BATCH)):
                batch = samples[batch_index * FACES_PER_BATCH : (batch_index + 1) * FACES_PER_BATCH]
                yield from self.score_batch(faces.float(), batch.get_landmarks(), batch.get_column("crc32").tolist())
