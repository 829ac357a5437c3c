"""Splice 3 s of each fake into 20 s of its original, and count the segments that `predict` localizes.

VIDEOS contains real/NAME.mp4 and fake/NAME_fake.mp4, as UADFV does, and SHARDS was built from it. Only pairs that the
model has not seen are used. A short original is played forwards and backwards until it is long enough.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import numpy as np

from faceshards.media.video import read_video
from faceshards.shardset import ShardSet
from faceshards.store.manifest import REAL
from supcon_mpl import Prediction, Predictor
from supcon_mpl.common.console import print_table, stdout_console

FRAME_RATE, SEGMENT_SECONDS, TOLERANCE_SECONDS = 30, 3, 0.5
TIMING_SCRIPT = """
import json, sys, time, supcon_mpl
predictor = supcon_mpl.Predictor(sys.argv[1])
next(predictor(sys.argv[2]))
start = time.perf_counter()
faces = sum(len(person.timeline) for result in predictor(*sys.argv[2:]) for person in result.faces)
print(json.dumps([faces, time.perf_counter() - start]))
"""


class TimedPrediction(NamedTuple):
    clip: Path
    prediction: Prediction
    seconds: float

    @classmethod
    def from_clip(cls, predictor: Predictor, clip: Path) -> "TimedPrediction":
        start = time.perf_counter()
        return cls(clip, next(predictor(clip)), time.perf_counter() - start)

    @property
    def face_count(self) -> int:
        return sum(len(person.timeline) for person in self.prediction.faces)


def write_clip(
    real: list[np.ndarray], fake: list[np.ndarray], first_fake_frame: int | None, frames: int, output_path: Path
) -> Path:
    """Write a clip of `real` with a segment of `fake` from `first_fake_frame` on, unless that is None."""
    length = min(len(real), len(fake))
    order = np.resize(np.r_[np.arange(length), np.arange(length - 2, 0, -1)], frames)
    height, width = (length_pixels // 2 * 2 for length_pixels in real[0].shape[:2])
    if output_path.exists():
        return output_path
    with av.open(str(output_path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"crf": "18", "preset": "superfast"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for position, frame_index in enumerate(order):
            source = (
                fake
                if first_fake_frame is not None and 0 <= position - first_fake_frame < SEGMENT_SECONDS * FRAME_RATE
                else real
            )
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(source[frame_index][:height, :width].copy(), "rgb24"))
            )
        container.mux(stream.encode())
    return output_path


def list_unseen_pairs(predictor: Predictor, videos: Path, shards: ShardSet) -> list[tuple[Path, Path]]:
    """Return the unseen (real, fake) pairs in a seeded random order, so that any prefix is an unbiased sample."""
    known = np.concatenate([predictor.model.seen_groups.trained, predictor.model.seen_groups.validated])
    usable = (shards.samples["label"] == REAL) & ~shards.shares_group(known)
    names = sorted(shards.get_video_names(np.unique(shards.samples["video"][usable])))
    reals = [videos / name for name in np.random.default_rng(0).permutation(names)]
    pairs = [(real, videos / "fake" / f"{real.stem}_fake.mp4") for real in reals]
    return [pair for pair in pairs if pair[1].exists()]


def get_max_mean_score(prediction: Prediction) -> float:
    return max((person.mean for person in prediction.faces if person.prominent), default=0)


def compute_boundary_error(prediction: Prediction, start: float) -> float:
    """Return the larger boundary error of the best predicted segment, in seconds."""
    errors = [max(abs(s.start - start), abs(s.end - start - SEGMENT_SECONDS)) for s in prediction.segments or []]
    return min(errors, default=np.inf)


def measure_first_pass_cost(args: argparse.Namespace, clips: list[Path]) -> tuple[int, float]:
    """Return the face count and seconds for 32 frames with no second pass, using the `--old` checkout if given."""
    if args.old:
        environment = os.environ | {"PYTHONPATH": f"{args.old / 'toolkit'}:{args.old / 'shards'}"}
        command = [sys.executable, "-c", TIMING_SCRIPT, str(args.model), *map(str, clips)]
        return tuple(json.loads(subprocess.check_output(command, env=environment)))
    predictor = Predictor(args.model, frames=32)
    predictor.run_first_pass(clips[0])
    start = time.perf_counter()
    predictions = [predictor.run_first_pass(clip).build_prediction("") for clip in clips]
    return sum(
        len(person.timeline) for prediction in predictions for person in prediction.faces
    ), time.perf_counter() - start


def print_costs(args: argparse.Namespace, timed_by_kind: dict[str, list[TimedPrediction]]) -> None:
    rows = []
    for kind, timed_predictions in timed_by_kind.items():
        if timed_predictions:
            faces, seconds = (
                sum(timed.face_count for timed in timed_predictions),
                sum(timed.seconds for timed in timed_predictions),
            )
            old_faces, old_seconds = measure_first_pass_cost(args, [timed.clip for timed in timed_predictions])
            counts = [f"{faces:,}", f"{old_faces:,}", f"{faces / old_faces:.2f}"]
            rows.append([kind, *counts, f"{seconds:.1f}", f"{old_seconds:.1f}", f"{seconds / old_seconds:.2f}"])
    print_table(["videos", "faces", "at 32 frames", "ratio", "seconds", "at 32 frames", "ratio"], rows)


def measure_localization(args: argparse.Namespace, directory: Path) -> None:
    predictor, frames = Predictor(args.model, threshold=args.threshold), args.seconds * FRAME_RATE
    threshold, rows, errors = predictor.rule.threshold, [], []
    spliced: list[TimedPrediction] = []
    unspliced: list[TimedPrediction] = []
    for paths in list_unseen_pairs(predictor, args.videos, ShardSet(args.shards))[: args.pairs]:
        name, full_scores = (
            f"{paths[0].stem}-{args.seconds}s",
            [get_max_mean_score(result) for result in predictor(paths)],
        )
        real, fake = ([frame.pixels for frame in read_video(path, range(frames))] for path in paths)
        unspliced.append(
            TimedPrediction.from_clip(predictor, write_clip(real, fake, None, frames, directory / f"{name}.mp4"))
        )
        count = args.splices if full_scores[0] < threshold <= full_scores[1] else 0
        pair_errors = []
        rng = np.random.default_rng(list(name.encode()))
        for first in rng.integers(FRAME_RATE, frames - (SEGMENT_SECONDS + 1) * FRAME_RATE, count):
            spliced.append(
                TimedPrediction.from_clip(
                    predictor, write_clip(real, fake, first, frames, directory / f"{name}-{first}.mp4")
                )
            )
            pair_errors.append(compute_boundary_error(spliced[-1].prediction, first / FRAME_RATE))
        errors += pair_errors
        ends = ", ".join(f"{error:.2f}" for error in pair_errors) or "pair misclassified"
        rows.append([name, *(f"{score:.2f}" for score in full_scores), unspliced[-1].prediction.verdict, ends])
    print_table(["pair", "real", "fake", "unspliced", "boundary error of each splice, s"], rows)
    detected_count = sum(result.prediction.verdict == "fake" for result in spliced)
    localized_count = np.count_nonzero(np.array(errors) <= TOLERANCE_SECONDS)
    stdout_console.print(
        f"Of {len(spliced)} splices, {detected_count} are classified as fake, "
        f"and {localized_count} have both boundaries within 0.5 s."
    )
    false_positives = [result.prediction for result in unspliced if result.prediction.verdict == "fake"]
    stdout_console.print(
        f"False positives on unspliced videos at {threshold:.4g}: {len(false_positives)} of {len(unspliced)}, "
        f"of which {sum(get_max_mean_score(result) < threshold for result in false_positives)} by a segment alone."
    )
    print_costs(args, {"spliced": spliced, "unspliced": unspliced})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "videos", "shards"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--pairs", type=int, metavar="N", help="at most this many (default: all)")
    parser.add_argument("--threshold", type=float, metavar="P", help="(default: the model's)")
    parser.add_argument("--splices", type=int, default=2, help="for each pair, at seeded positions (default: 2)")
    parser.add_argument("--seconds", type=int, default=20, help="of each video (default: 20)")
    parser.add_argument("--clips", type=Path, metavar="DIR", help="keep the videos here, and use them again")
    parser.add_argument(
        "--old", type=Path, metavar="CHECKOUT", help="a version without segments, to count and time against"
    )
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        directory = args.clips or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        measure_localization(args, directory)


if __name__ == "__main__":
    main()
