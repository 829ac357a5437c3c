"""Prediction on images and videos. Each face is cropped and JPEG-encoded as `shard` would store it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from faceshards.errors import UnreadableInputError, get_skip_reason
from faceshards.faces.crops import FaceCrop, FrameDetections
from faceshards.faces.detect import FaceDetector
from faceshards.faces.reframe import reframe_faces
from faceshards.media.decode_warnings import DecodeWarning
from faceshards.media.images import Frame, decode_image
from faceshards.media.video import FrameSelection, read_video
from faceshards.shardset import UNLABELED, ShardSet
from faceshards.source import escape_filename
from faceshards.store.manifest import BOX_ALIGNMENT
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.loading.opencv_reader import crop_and_resize, decode_jpegs
from supcon_mpl.data.transforms.augment import compute_decoded_size
from supcon_mpl.data.transforms.blending import normalize_landmarks
from supcon_mpl.inference.inputs import ImageInput, VideoInput, check_regular_file, iterate_inputs, open_file
from supcon_mpl.inference.prediction import FaceObservation, Prediction
from supcon_mpl.inference.sampling import DEFAULT_INTERVAL_SECONDS, FrameCount, FrameSampler
from supcon_mpl.inference.scorer import FACES_PER_BATCH, FaceScorer
from supcon_mpl.inference.significance import get_undecided_reason
from supcon_mpl.inference.verdicts import DecisionRule, FileAnalysis

DAMAGED_VIDEO_NOTE = "damaged or truncated, so only the decodable frames were scored"


class EncodedFace(NamedTuple):
    """A face crop with no reference to its frame's pixels, so that a batch does not keep frames in memory."""

    person: int
    frame: int
    seconds: float | None
    jpeg: bytes
    landmarks: np.ndarray
    box: np.ndarray

    @classmethod
    def from_crop(cls, person: int, face: FaceCrop) -> "EncodedFace":
        return cls(person, face.frame.number, face.frame.seconds, face.jpeg, face.landmarks, face.box)


@dataclass
class FileObservations:
    """The scored faces of one file, by person."""

    timelines: dict[int, list[FaceObservation]] = field(default_factory=lambda: defaultdict(list))
    top_scoring: dict[int, tuple[FaceObservation, bytes]] = field(default_factory=dict)
    """Each person's highest-scoring observation and its JPEG, for the visualization."""

    def add_observation(self, face: EncodedFace, observation: FaceObservation) -> None:
        self.timelines[face.person].append(observation)
        highest = self.top_scoring.get(face.person)
        if highest is None or observation.fake_probability > highest[0].fake_probability:
            self.top_scoring[face.person] = observation, face.jpeg


class Predictor(FaceScorer):
    """A detector for images, videos and shard sets, loaded once from a run or an exported model.

    By default it samples at least 32 frames of a video, at most `every` seconds apart. An integer `frames` sets a fixed
    count, and None selects all frames. `threshold` overrides the model's stored threshold.
    """

    def __init__(
        self,
        model: str | Path,
        ost: OstOptions | None = None,
        frames: FrameCount = "auto",
        cropped: bool = False,
        threshold: float | None = None,
        every: float = DEFAULT_INTERVAL_SECONDS,
    ) -> None:
        self._sampler, self._cropped = FrameSampler(frames, every), cropped
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"--threshold must be a probability from 0 to 1, got {threshold}")
        super().__init__(Path(model), ost)
        settings, self.undecided_reason = self.model.settings, get_undecided_reason(self.model)
        self.rule = (
            DecisionRule(settings.effective_threshold, not self.undecided_reason)
            if threshold is None
            else DecisionRule(threshold)
        )
        self._face_detector = FaceDetector(self.device)
        if settings.synthetic:
            print_warning("this model was trained on synthetic faces, so its scores are not meaningful for real faces")
        if self.undecided_reason:
            outcome = "its verdicts are unreliable" if self.rule.is_enabled else "it gives no verdict"
            print_warning(f"the model is not significantly better than chance, so {outcome}: {self.undecided_reason}")
        fitted_threshold = settings.threshold if threshold is None else None
        self._max_fitted_face_count = fitted_threshold.most_faces if fitted_threshold else None
        if fitted_threshold and (ost or self._sampler != FrameSampler()):
            print_warning(
                "the threshold was fitted without --ost, --frames or --every, so its bound does not hold with them"
            )

    def __call__(self, *inputs: Any, pictures: str | Path | None = None) -> Iterator[Prediction]:
        """Yield a prediction for each image and video, in input order.

        An input is a path to a file, a directory or shards; a file's bytes; a PIL image; an RGB array; or a list of
        these. If `pictures` is set, a visualization of each prediction is written to that directory.
        """
        directory = Path(pictures) if pictures else None
        # Images are batched, since a forward pass on one face costs as much as six faces in a batch.
        pending_images: list[tuple[ImageInput, list[EncodedFace] | Prediction]] = []
        for item in iterate_inputs(inputs):
            if isinstance(item, ImageInput):
                pending_images.append((item, self._extract_image_faces(item)))
                if len(pending_images) < FACES_PER_BATCH and not directory:
                    continue
            yield from self._predict_images(pending_images, directory)
            pending_images = []
            if isinstance(item, VideoInput):
                yield self._predict_video(item, directory)
            elif isinstance(item, ShardSet):
                yield from self._predict_shards(item, directory)
            elif isinstance(item, Prediction):
                yield item
        yield from self._predict_images(pending_images, directory)

    def run_first_pass(self, path: Path) -> FileAnalysis:
        """Analyze the file at `path` without a second pass. Raise `UnreadableInputError` if it cannot be decoded."""
        file = open_file(path)
        if isinstance(file, VideoInput):
            return self._analyze_video(file, set(), run_second_pass=False)[0]
        return FileAnalysis(self._collect_observations(self.extract_faces(path)).timelines, self.rule)

    def extract_faces(self, path: Path) -> Iterator[EncodedFace]:
        """Return the faces that the first pass detects in the file at `path`."""
        file = open_file(path)
        frames = [file.read()] if isinstance(file, ImageInput) else self.read_frames(file, self._sampler, set())
        return self._crop_faces(self._create_cropper(isinstance(file, ImageInput)), frames)

    def read_frames(
        self, video: VideoInput, frame_selection: FrameSelection, decode_warnings: set[DecodeWarning]
    ) -> Iterator[Frame]:
        check_regular_file(video.path)
        return read_video(video.path, frame_selection, torch.get_num_threads(), decode_warnings)

    def _create_cropper(self, is_image: bool) -> FrameDetections:
        crop = self.model.settings.crop
        if crop.alignment != BOX_ALIGNMENT and not crop.framing and not self._cropped:
            raise UserError(
                "the model was trained on crops without landmarks, so its framing cannot be reproduced; "
                "pass crops from the same tool, with --cropped"
            )
        return FrameDetections(self._face_detector, crop, self._cropped, is_image)

    def _crop_faces(
        self, cropper: FrameDetections, frames: Iterable[Frame], strict: bool = True
    ) -> Iterator[EncodedFace]:
        faces = cropper.crop_faces(frames)
        if self._cropped:
            faces = ((0, face) for face in reframe_faces((face for _, face in faces), self.model.settings.crop, strict))
        return (EncodedFace.from_crop(*person_and_crop) for person_and_crop in faces)

    def _score_faces(self, faces: Iterable[EncodedFace]) -> Iterator[tuple[EncodedFace, FaceObservation]]:
        remaining = iter(faces)
        while batch := list(islice(remaining, FACES_PER_BATCH)):
            points = np.array([face.landmarks for face in batch], np.float32)
            landmarks, jpegs = normalize_landmarks(points, self.model.settings.crop.size), [face.jpeg for face in batch]
            scores = self.score_batch(self.decode_jpegs(jpegs), landmarks, list(map(crc32, jpegs)))
            for face, (score, adapted) in zip(batch, scores, strict=True):
                position = {"frame": face.frame, "seconds": face.seconds, "box": face.box.round().astype(int).tolist()}
                yield face, FaceObservation(**position, fake_probability=score, adapted=adapted)

    def _collect_observations(self, faces: Iterable[EncodedFace]) -> FileObservations:
        file_observations = FileObservations()
        for face, observation in self._score_faces(faces):
            file_observations.add_observation(face, observation)
        return file_observations

    def _extract_image_faces(self, image: ImageInput) -> list[EncodedFace] | Prediction:
        try:
            return list(self._crop_faces(self._create_cropper(is_image=True), [image.read()]))
        except (UnreadableInputError, OSError) as error:
            return Prediction.from_error(image.name, get_skip_reason(error))

    def _predict_images(
        self, images: list[tuple[ImageInput, list[EncodedFace] | Prediction]], directory: Path | None
    ) -> Iterator[Prediction]:
        observations = self._score_faces(face for _, faces in images if isinstance(faces, list) for face in faces)
        for image, faces in images:
            if isinstance(faces, Prediction):
                yield faces
                continue
            file_observations = FileObservations()
            for face, observation in islice(observations, len(faces)):
                file_observations.add_observation(face, observation)
            prediction = FileAnalysis(file_observations.timelines, self.rule).build_prediction(image.name)
            yield self._add_visualization(prediction, file_observations, image, directory)

    def _predict_video(self, video: VideoInput, directory: Path | None) -> Prediction:
        decode_warnings: set[DecodeWarning] = set()
        try:
            analysis, file_observations = self._analyze_video(video, decode_warnings)
        except (UnreadableInputError, OSError) as error:
            return Prediction.from_error(video.name, get_skip_reason(error))
        self._check_face_count(analysis, video.name)
        prediction = analysis.build_prediction(video.name)
        if DecodeWarning.DAMAGED in decode_warnings:
            prediction.note = DAMAGED_VIDEO_NOTE
        return self._add_visualization(prediction, file_observations, video, directory)

    def _analyze_video(
        self, video: VideoInput, decode_warnings: set[DecodeWarning], run_second_pass: bool = True
    ) -> tuple[FileAnalysis, FileObservations]:
        cropper = self._create_cropper(is_image=False)
        frame_times: dict[int, float] = {}

        def read_and_record_frames(frame_selection: FrameSelection) -> Iterator[Frame]:
            for frame in self.read_frames(video, frame_selection, decode_warnings):
                frame_times[frame.number] = frame.time
                yield frame

        first_pass = self._collect_observations(self._crop_faces(cropper, read_and_record_frames(self._sampler)))
        if not frame_times:
            raise UnreadableInputError("no frame can be decoded")
        analysis = FileAnalysis(first_pass.timelines, self.rule, list(frame_times.values()))
        if run_second_pass and (people_by_frame := _map_times_to_frames(analysis.plan_second_pass(), frame_times)):
            second_pass = FileObservations(top_scoring=first_pass.top_scoring)
            faces = self._crop_faces(cropper, read_and_record_frames(sorted(people_by_frame)), strict=False)
            for face, observation in self._score_faces(
                face for face in faces if face.person in people_by_frame[face.frame]
            ):
                observation.closer_look = True
                second_pass.add_observation(face, observation)
            analysis.add_second_pass(second_pass.timelines, list(frame_times.values()))
        return analysis, first_pass

    def _check_face_count(self, analysis: FileAnalysis, name: str) -> None:
        if self._max_fitted_face_count is not None and analysis.face_count > self._max_fitted_face_count:
            print_warning(
                f"{name!r} has {analysis.face_count:,} faces, but the threshold was fitted on videos with at most "
                f"{self._max_fitted_face_count:,}, so its bound on false alarms does not cover videos like this; "
                "fit it on such videos with `export --real`"
            )
            self._max_fitted_face_count = None  # warn only once

    def _add_visualization(
        self,
        prediction: Prediction,
        file_observations: FileObservations,
        file: ImageInput | VideoInput,
        directory: Path | None,
    ) -> Prediction:
        if directory and prediction.faces:
            top_observation, jpeg = file_observations.top_scoring[
                sorted(file_observations.top_scoring)[_find_deciding_face(prediction)]
            ]
            frame = (
                file.read()
                if isinstance(file, ImageInput)
                else next(self.read_frames(file, [top_observation.frame], set()))
            )
            self._save_visualization(prediction, top_observation, frame.pixels, self.decode_jpegs([jpeg]), directory)
        return prediction

    def _save_visualization(
        self, prediction: Prediction, top_observation: FaceObservation, frame: np.ndarray, face: Tensor, directory: Path
    ) -> None:
        from supcon_mpl.inference import visualization  # Matplotlib is slow to import

        occlusion_map = visualization.compute_occlusion_map(face, self.compute_probabilities)
        prediction.picture = str(
            visualization.draw_prediction(prediction, top_observation, frame, face, occlusion_map, directory)
        )

    def _predict_shards(self, shards: ShardSet, directory: Path | None) -> Iterator[Prediction]:
        image_size = shards.manifest.size
        if shards.shares_group(self.model.seen_groups.trained).any():
            print_warning(f"the model was trained on some videos in {shards.location}; `evaluate` excludes those")
        for video in self.score_videos(shards, np.arange(len(shards.samples))):
            rows, scores, timeline = video.rows, video.probabilities, video.build_timeline(shards)
            samples = shards.samples[rows]
            (name,) = shards.get_video_names(samples["video"][:1])
            prediction = FileAnalysis({0: timeline}, self.rule).build_prediction(
                escape_filename(f"{shards.location}/{name}")
            )
            if samples["label"][0] != UNLABELED:
                prediction.label = int(samples["label"][0])
            if directory:
                jpeg = shards.read_jpeg(rows[scores.argmax()])
                (window,) = self.reframe_samples(shards, rows).windows.tolist()
                face = crop_and_resize(
                    decode_jpegs([jpeg], image_size), window, compute_decoded_size(self.model.settings.size)
                ).float()
                self._save_visualization(
                    prediction, timeline[scores.argmax()], decode_image(jpeg).pixels, face, directory
                )
            yield prediction


def _find_deciding_face(prediction: Prediction) -> int:
    prominent_indices = [index for index, person in enumerate(prediction.faces) if person.prominent]
    return max(prominent_indices, key=lambda index: prediction.faces[index].fake_probability)


def _map_times_to_frames(people_by_time: dict[float, set[int]], frame_times: dict[int, float]) -> dict[int, set[int]]:
    """Convert the keys of `people_by_time` to frame numbers, and omit the frames already in `frame_times`."""
    numbers = (
        np.interp(list(people_by_time), np.maximum.accumulate(list(frame_times.values())), list(frame_times))
        .round()
        .astype(int)
    )
    people_by_frame: dict[int, set[int]] = defaultdict(set)
    for number, person_ids in zip(numbers.tolist(), people_by_time.values(), strict=True):
        if number not in frame_times:
            people_by_frame[number] |= person_ids
    return people_by_frame
