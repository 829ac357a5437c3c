"""One-shot test-time training (OST) for any trained model. The model adapts to each face independently."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.signals import iterate_until_stopped
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.transforms import blending
from supcon_mpl.inference.ost_templates import OstFaces, find_training_shards, select_ost_samples
from supcon_mpl.methods.ost_inner_step import compute_adapted_logits
from supcon_mpl.models.calibration import fit_calibration
from supcon_mpl.models.store import Calibration, SeenGroups, StoredModel, find_model, translate_read_errors

TEMPLATES_FILE = "templates.npz"
AVERAGED_TEMPLATE_COUNT = 4
META_TRAINED_METHOD = "ost"
"""Models of this method are meta-trained for the full inner step, so `OstOptions.limit` does not apply."""


class OstAdapter:
    def __init__(
        self, model: StoredModel, templates: OstFaces, options: OstOptions, calibration: Calibration | None = None
    ) -> None:
        self.model, self.templates, self._options = model, templates, options
        self.calibration = calibration or model.settings.calibration
        """The calibration of adapted margins, which are biased toward fake."""
        self._device = model.detector.device

    @classmethod
    def from_model(cls, model: StoredModel, path: Path, options: OstOptions) -> "OstAdapter":
        """Create an adapter for `model`, which was loaded from `path`.

        The adapter's `model` also records the groups of the templates as seen.
        """
        templates_path = find_model(path) / TEMPLATES_FILE
        if templates_path.is_file() and not options.templates:
            with translate_read_errors(templates_path.parent), np.load(templates_path, allow_pickle=False) as saved:
                faces = OstFaces(torch.from_numpy(saved["images"]), saved["landmarks"], saved["labels"])
                return cls(model, faces, options, Calibration.model_validate_json(str(saved["calibration"])))
        templates, validation = select_ost_samples(model, options.templates or find_training_shards(path))
        model = replace(
            model,
            seen_groups=model.seen_groups
            | SeenGroups.from_labeled(templates.get_identities(), validation.get_identities()),
        )
        adapter = cls(model, OstFaces.from_samples(templates, model.settings.size), options)
        if len(np.unique(validation.get_column("label"))) < 2:
            print_warning(
                "the validation faces lack one or both classes, so OST scores are uncalibrated and biased toward fake"
            )
            return adapter
        faces = OstFaces.from_samples(validation, model.settings.size)
        seeds = validation.get_column("crc32")
        rows = iterate_until_stopped(slice(row, row + 1) for row in range(len(seeds)))
        margins = np.concatenate(
            [adapter.compute_margins(faces.images[row], faces.landmarks[row], seeds[row].tolist()) for row in rows]
        )
        adapter.calibration = fit_calibration(margins, faces.labels, len(np.unique(validation.get_video_ids())))
        return adapter

    def save_templates(self, directory: Path) -> None:
        faces, calibration = self.templates, self.calibration.model_dump_json()
        np.savez(
            directory / TEMPLATES_FILE,
            images=faces.images.numpy(),
            landmarks=faces.landmarks,
            labels=faces.labels,
            calibration=calibration,
        )

    def adapt_scores(
        self, scores: np.ndarray, images: Tensor, landmarks: np.ndarray, seeds: Sequence[int]
    ) -> np.ndarray:
        """Overwrite `scores` in place for the faces that have landmarks, and return the mask of those faces."""
        has_landmarks = np.isfinite(landmarks).all((1, 2))
        margins = self.compute_margins(
            images[torch.from_numpy(has_landmarks)], landmarks[has_landmarks], np.array(seeds)[has_landmarks].tolist()
        )
        scores[has_landmarks] = self.calibration.compute_probabilities(margins)
        return has_landmarks

    @torch.no_grad()
    def compute_margins(self, images: Tensor, landmarks: np.ndarray, seeds: Sequence[int]) -> np.ndarray:
        """Return each face's adapted margin. Its seed, the CRC-32 of its JPEG, determines its template and blend."""
        points = torch.from_numpy(landmarks).to(self._device)
        faces = zip(images.to(self._device), points, map(np.random.default_rng, seeds), strict=True)
        return np.array(
            [self._compute_margin(image[None], face_landmarks[None], rng) for image, face_landmarks, rng in faces]
        )

    def _compute_margin(self, image: Tensor, landmarks: Tensor, rng: np.random.Generator) -> float:
        options, templates, detector, margins = self._options, self.templates, self.model.detector, []
        limit = 0 if self.model.settings.method == META_TRAINED_METHOD else options.limit
        for index in self._select_templates(image, rng):
            template, points, labels, random_values = (
                torch.as_tensor(array, device=self._device)
                for array in (
                    templates.images[index][None],
                    templates.landmarks[index][None],
                    [templates.labels[index], 1],
                    rng.random((1, blending.RANDOM_VALUE_COUNT), np.float32),
                )
            )
            support = torch.cat([template, blending.blend_faces(image, landmarks, template, points, random_values)])
            logits = compute_adapted_logits(detector, support, labels, image, options.lr, options.steps, limit=limit)
            margins.append(logits.diff())
        return torch.cat(margins).mean().item()

    def _select_templates(self, image: Tensor, rng: np.random.Generator) -> list[int]:
        if self._options.choice == "nearest":
            return [int((self._template_features - self.model.detector.encoder(image)).norm(dim=1).argmin())]
        count = AVERAGED_TEMPLATE_COUNT if self._options.choice == "average" else 1
        return rng.permutation(len(self.templates.labels))[:count].tolist()

    @cached_property
    def _template_features(self) -> Tensor:
        return torch.cat(
            [self.model.detector.encoder(batch.to(self._device)) for batch in self.templates.images.split(8)]
        )
