"""Measure how OST variants, and a second pass on the flipped image, change a model's AUC on validation faces."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from faceshards.shardset import ShardSet
from supcon_mpl import OstOptions
from supcon_mpl.common.console import stdout_console
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.evaluation.metrics import LabeledScores, compute_interval
from supcon_mpl.evaluation.splits import UnseenSplit
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.inference.ost_templates import OstFaces, find_training_shards, select_ost_samples
from supcon_mpl.inference.scorer import FaceScorer
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.store import StoredModel
from supcon_mpl.models.tuning import NORM_LAYERS

DEFAULT_OPTIONS = OstOptions()
OST_VARIANTS = (
    ("all", DEFAULT_OPTIONS.lr, DEFAULT_OPTIONS.limit, "random"),
    ("all", DEFAULT_OPTIONS.lr, 0, "random"),
    ("all", 5e-5, 0, "random"),
    ("all", 5e-6, 0, "random"),
    ("all", 5e-5, 0, "nearest"),
    ("all", 5e-5, 0, "real"),
    ("norms", 5e-3, 0, "random"),
    ("head", 5e-2, 0, "random"),
)
"""Which weights adapt, the step size, its limit, and the templates."""


def select_trainable_weights(detector: Detector, weights: str) -> None:
    layers: dict[str, list[nn.Module]] = {
        "all": [detector],
        "norms": [layer for layer in detector.modules() if isinstance(layer, NORM_LAYERS)],
        "head": [detector.classifier],
    }
    detector.requires_grad_(False)
    for layer in layers[weights]:
        layer.requires_grad_(True)


@torch.no_grad()
def compute_plain_margins(detector: Detector, faces: OstFaces, flipped: bool = False) -> np.ndarray:
    images = (faces.images.flip(3) if flipped else faces.images).to(detector.device)
    return torch.cat([detector(batch).diff()[:, 0] for batch in images.split(8)]).double().cpu().numpy()


def compute_adapted_margins(
    model: StoredModel, templates: OstFaces, faces: OstFaces, weights: str, lr: float, limit: float, choice: str
) -> np.ndarray:
    select_trainable_weights(model.detector, weights)
    if choice == "real":
        real = templates.labels == 0
        templates = OstFaces(templates.images[real], templates.landmarks[real], templates.labels[real])
    options = OstOptions(lr=lr, limit=limit, choice="nearest" if choice == "nearest" else "random")
    return OstAdapter(model, templates, options).compute_margins(
        faces.images, faces.landmarks, range(len(faces.labels))
    )


def select_balanced_samples(model: StoredModel, location: str, count: int) -> Samples:
    samples = UnseenSplit.from_model(model, ShardSet(location), "val").samples
    samples = samples[np.isfinite(samples.get_landmarks()).all((1, 2))]
    samples = samples[np.argsort(samples.get_group_ids(), kind="stable")]
    labels = samples.get_column("label")
    return samples[np.concatenate([np.flatnonzero(labels == label)[: count // 2] for label in (0, 1)])]


def iterate_ost_variants(
    model: StoredModel, run: Path, count: int
) -> Iterator[tuple[str, Callable[[OstFaces], np.ndarray]]]:
    templates = OstFaces.from_samples(select_ost_samples(model, find_training_shards(run))[0], model.settings.size)
    for weights, lr, limit, choice in OST_VARIANTS[:count]:
        margins = partial(compute_adapted_margins, model, templates, weights=weights, lr=lr, limit=limit, choice=choice)
        yield f"OST on {weights} weights, step {lr:g}, limit {limit:g}, {choice} templates", margins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("shards")
    parser.add_argument("--faces", type=int, default=200)
    parser.add_argument(
        "--trials", type=int, default=len(OST_VARIANTS), help="the number of OST variants; the first has its defaults"
    )
    args = parser.parse_args()
    model = FaceScorer(args.run).model
    samples = select_balanced_samples(model, args.shards, args.faces)
    faces = OstFaces.from_samples(samples, model.settings.size)
    plain = LabeledScores(faces.labels, compute_plain_margins(model.detector, faces), samples.get_group_ids())
    stdout_console.print(f"{len(samples)} faces, plain: AUC {plain.compute_metrics()['auc']:.3f}")

    def print_auc_change(title: str, margins: np.ndarray) -> None:
        changed = replace(plain, scores=margins)
        differences = changed.bootstrap_metrics()["auc"] - plain.bootstrap_metrics()["auc"]
        low, high = compute_interval(differences) or (np.nan, np.nan)
        auc_change = changed.compute_metrics()["auc"] - plain.compute_metrics()["auc"]
        stdout_console.print(f"{title}: {auc_change:+.3f} ({low:+.3f} to {high:+.3f})")

    print_auc_change(
        "Averaged with the flipped image", plain.scores + compute_plain_margins(model.detector, faces, flipped=True)
    )
    for title, margins in iterate_ost_variants(model, args.run, args.trials):
        print_auc_change(title, margins(faces))


if __name__ == "__main__":
    main()
