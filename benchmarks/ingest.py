"""Videos per second of `shard` against a conventional OpenCV and MTCNN script, and whether both find the same faces.

python benchmarks/ingest.py DIRECTORY [--videos 16]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from faceshards.build import ShardOptions, build
from faceshards.faces.crops import crop_faces
from faceshards.faces.detect import FaceDetector
from faceshards.faces.mtcnn import VerifiedMtcnn
from faceshards.faces.track import compute_iou
from faceshards.layouts.tree import VIDEO_EXTENSIONS
from faceshards.media.video import read_video, select_evenly_spaced
from faceshards.store.manifest import CropSpec
from supcon_mpl.common.console import print_table

FRAMES = 32
CROP = CropSpec()

Boxes = dict[tuple[Path, int], np.ndarray]  # by video and frame


def run_baseline_script(videos: list[Path], output_directory: Path, mtcnn: VerifiedMtcnn) -> Boxes:
    """Decode every frame with OpenCV and run MTCNN on 32 at full size; each uses all cores, or the GPU."""
    boxes_by_frame = {}
    for video in videos:
        capture = cv2.VideoCapture(str(video))
        frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        selected_frames = set(select_evenly_spaced(frame_count, FRAMES).tolist())
        for frame_index in range(frame_count):
            success, frame = capture.read()
            if not success or frame_index not in selected_frames:
                continue
            boxes, _ = mtcnn.detect(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            if boxes is not None:
                boxes_by_frame[video, frame_index] = boxes = boxes.astype(float)
                center, half_size = (
                    (boxes[0, :2] + boxes[0, 2:]) / 2,
                    max(boxes[0, 2:] - boxes[0, :2]) * CROP.margin / 2,
                )
                left, top, right, bottom = np.r_[center - half_size, center + half_size].clip(0).astype(int)
                face = cv2.resize(frame[top:bottom, left:right], (CROP.size, CROP.size))
                cv2.imwrite(str(output_directory / f"{video.stem}_{frame_index}.jpg"), face)
        capture.release()
    return boxes_by_frame


def detect_toolkit_boxes(videos: list[Path], detector: FaceDetector) -> Boxes:
    """Run the toolkit's detection again, untimed, since shards do not store boxes."""
    return {
        (video, face.frame.number): face.box
        for video in videos
        for face in crop_faces(read_video(video, FRAMES), detector, CROP)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains the videos, at any depth")
    parser.add_argument("--videos", type=int, default=16, help="the number of videos, evenly spaced")
    args = parser.parse_args()
    paths = sorted(path for path in args.directory.rglob("*") if path.suffix.lower() in VIDEO_EXTENSIONS)
    if not paths:
        parser.error(f"{args.directory} contains no videos")

    detector = FaceDetector()
    mtcnn = VerifiedMtcnn(device=detector.device)
    with tempfile.TemporaryDirectory() as scratch:
        source, crops = Path(scratch, "videos"), Path(scratch, "crops")
        source.mkdir(), crops.mkdir()
        selected_paths = [paths[index] for index in select_evenly_spaced(len(paths), args.videos)]
        videos = [Path(shutil.copy(path, source / f"{n}{path.suffix}")) for n, path in enumerate(selected_paths)]
        mtcnn.detect(next(read_video(videos[0], 1)).pixels)  # exclude torch and CUDA start-up from both timings

        start = time.perf_counter()
        baseline_boxes = run_baseline_script(videos, crops, mtcnn)
        baseline_seconds = time.perf_counter() - start
        start = time.perf_counter()
        shards = build(source, Path(scratch, "shards"), ShardOptions(frames=FRAMES))
        toolkit_seconds = time.perf_counter() - start
        names = shards.get_video_names(shards.samples["video"])
        stored = {(source / name, frame) for name, frame in zip(names, shards.samples["frame"].tolist(), strict=True)}
        toolkit_boxes = detect_toolkit_boxes(videos, detector)

    common_frames = baseline_boxes.keys() & stored & toolkit_boxes.keys()
    best_ious = np.array(
        [max(compute_iou(toolkit_boxes[key], box) for box in baseline_boxes[key]) for key in common_frames]
    )
    largest_face_ious = np.array([compute_iou(toolkit_boxes[key], baseline_boxes[key][0]) for key in common_frames])
    device = torch.cuda.get_device_name() if detector.device.type == "cuda" else "CPU"
    print(f"{len(videos)} videos of {args.directory}, {FRAMES} frames each, detection on {device}")
    print_table(
        ["", "seconds", "videos/s", "ratio", "faces"],
        [
            (name, f"{seconds:.1f}", f"{len(videos) / seconds:.2f}", f"{baseline_seconds / seconds:.1f}x", faces)
            for name, seconds, faces in [
                ("baseline script", baseline_seconds, len(baseline_boxes)),
                ("shard", toolkit_seconds, len(stored)),
            ]
        ],
    )
    print_table(
        ["of the frames where the baseline script finds a face", ""],
        [
            ("shard has a face", f"{len(common_frames) / len(baseline_boxes):.1%}"),
            ("with IoU >= 0.7 to one of the script's faces", f"{(best_ious >= 0.7).sum() / len(baseline_boxes):.1%}"),
            (
                "with IoU >= 0.7 to the script's largest face",
                f"{(largest_face_ious >= 0.7).sum() / len(baseline_boxes):.1%}",
            ),
            ("median and lowest IoU", f"{np.median(best_ious):.2f}, {best_ious.min():.2f}"),
        ],
    )


if __name__ == "__main__":
    main()
