"""The model that `mlflow models serve` loads. Requests carry file contents, and responses match `predict --json`.

No request field is ever interpreted as a path or a URL.
"""

import base64
import os
import time
from collections.abc import Iterator
from threading import Lock
from typing import Any

from faceshards.errors import UnreadableInputError, UserError
from faceshards.media.decode_warnings import DecodeWarning
from faceshards.media.images import Frame, read_image_size
from faceshards.media.video import FrameSelection, measure_video
from faceshards.plugins import import_class
from supcon_mpl.inference.inputs import ImageInput, VideoInput, open_bytes
from supcon_mpl.inference.prediction import Prediction
from supcon_mpl.inference.predictor import Predictor

MAX_REQUEST_FILES, MAX_REQUEST_BYTES = 32, 50_000_000
MAX_IMAGE_PIXELS, MAX_VIDEO_PIXELS, MAX_VIDEO_FRAMES, MAX_VIDEO_SECONDS = 52_000_000, 4096 * 2304, 18_100, 300
MAX_NAME_LENGTH = 255
TIMEOUT_VARIABLE, TRUST_VARIABLE = "MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", "SUPCON_MPL_TRUST"
TIMEOUT_FRACTION = 0.9
"""The fraction of MLflow's timeout to use. At its timeout MLflow abandons a request without canceling the work."""
TIMEOUT_ERROR = f"the request timed out; send fewer or shorter files, or serve with a higher {TIMEOUT_VARIABLE}"


class DeadlinePredictor(Predictor):
    deadline = float("inf")

    def read_frames(
        self, video: VideoInput, frame_selection: FrameSelection, decode_warnings: set[DecodeWarning]
    ) -> Iterator[Frame]:
        for frame in super().read_frames(video, frame_selection, decode_warnings):
            if time.monotonic() > self.deadline:
                raise UnreadableInputError(TIMEOUT_ERROR)
            yield frame


class ServedModel:
    def __init__(self, directory: str) -> None:
        for class_path in os.environ.get(TRUST_VARIABLE, "").split():
            import_class(class_path)
        self._predictor, self._lock = DeadlinePredictor(directory), Lock()
        self._timeout_seconds = TIMEOUT_FRACTION * float(os.environ.get(TIMEOUT_VARIABLE, 60))

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Predict each row of the data frame `model_input`, which has a base64 `file` and an optional `name`."""
        rows, deadline = model_input.to_dict("records"), time.monotonic() + self._timeout_seconds
        names = [_get_input_name(row, input_number) for input_number, row in enumerate(rows, 1)]
        if size_error := _find_request_size_error([row["file"] for row in rows]):
            predictions = [Prediction.from_error(name, size_error) for name in names]
        else:
            predictions = [
                self._predict_encoded_file(name, row["file"], deadline) for name, row in zip(names, rows, strict=True)
            ]
        return [prediction.model_dump(mode="json", exclude_none=True) for prediction in predictions]

    def _predict_encoded_file(self, name: str, text: Any, deadline: float) -> Prediction:
        try:
            data = _decode_base64(text)
            (prediction,) = (self._predict_input(file, data, deadline) for file in open_bytes(name, data))
        except (UnreadableInputError, UserError) as error:
            return Prediction.from_error(name, str(error))
        return prediction

    def _predict_input(self, file: ImageInput | VideoInput | Prediction, data: bytes, deadline: float) -> Prediction:
        if isinstance(file, Prediction):
            return file
        _check_limits(file, data)
        with self._lock:  # bounds memory to one file at a time; rejected files do not wait for the lock
            if time.monotonic() > deadline:
                raise UnreadableInputError(TIMEOUT_ERROR)
            self._predictor.deadline = deadline
            return next(self._predictor(file))


def _load_pyfunc(directory: str) -> ServedModel:
    """Load the model. Stored MLflow models name this module, and MLflow calls this function by name."""
    return ServedModel(directory)


def _get_input_name(row: dict[str, Any], input_number: int) -> str:
    name = row.get("name")
    return name[:MAX_NAME_LENGTH] if isinstance(name, str) else f"<input {input_number}>"


def _find_request_size_error(files: list[Any]) -> str | None:
    if len(files) > MAX_REQUEST_FILES:
        return f"too many files: got {len(files)}, but a request may contain at most {MAX_REQUEST_FILES} files"
    if sum(len(text) - text.count("\n") for text in files if isinstance(text, str)) * 3 // 4 > MAX_REQUEST_BYTES + 2:
        return f"too large: the files of a request may total at most {MAX_REQUEST_BYTES // 10**6} MB"
    return None


def _decode_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except (ValueError, AttributeError, TypeError) as error:
        raise UnreadableInputError(
            "`file` must be the file's content in base64; the server opens no path or URL"
        ) from error


def _check_limits(file: ImageInput | VideoInput, data: bytes) -> None:
    if isinstance(file, ImageInput):
        width, height = read_image_size(data)
        if width * height > MAX_IMAGE_PIXELS:
            raise UnreadableInputError(f"too large: {width} x {height} is over {MAX_IMAGE_PIXELS // 10**6} megapixels")
        return
    width, height, frame_count, seconds = measure_video(file.path)
    if width * height > MAX_VIDEO_PIXELS:
        raise UnreadableInputError(f"too large: a video of {width} x {height} has more pixels than 4096 x 2304")
    if frame_count > MAX_VIDEO_FRAMES or seconds > MAX_VIDEO_SECONDS:
        raise UnreadableInputError(
            f"too long: {seconds:,.0f} s in {frame_count:,} frames exceeds "
            f"{MAX_VIDEO_SECONDS} s or {MAX_VIDEO_FRAMES:,} frames"
        )
