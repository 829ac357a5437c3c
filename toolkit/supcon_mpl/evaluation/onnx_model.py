"""An external detector in an ONNX file, run on the faces of a shard set."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from timm import data as constants

from supcon_mpl.common.console import create_progress_bar
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.inference.export import ONNX_INPUT_NAME, ONNX_OUTPUT_NAME

DEFAULT_BATCH_SIZE = 32
PIXEL_NORMALIZATIONS = {
    "0-255": (0, 1 / 255),
    "0-1": (0, 1),
    "centred": (0.5, 0.5),
    "imagenet": (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    "clip": (constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD),
}
"""For each value of `--pixels`, the mean and std that normalize RGB values in [0, 1]."""
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


class OnnxModel:
    def __init__(self, path: Path, pixels: str | None) -> None:
        import onnxruntime  # slow to import

        self._path = path
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise UserError(
                f"{path} is not an ONNX model that ONNX Runtime can load ({describe_error(error)}); export it again"
            ) from error
        self._input, *extra_inputs = self._session.get_inputs()
        self._output = self._session.get_outputs()[0].name
        shape = self._input.shape
        if extra_inputs or len(shape) != 4 or 3 not in (shape[1], shape[3]) or self._input.type not in INPUT_DTYPES:
            raise UserError(
                f"{path} must have one input, a float batch of RGB images, but has {1 + len(extra_inputs)}, starting "
                f"with {self._input.type} of shape {shape}; pass its scores as a CSV file instead"
            )
        self._channels_first = shape[1] == 3
        image_sizes = {
            image_size
            for image_size in (shape[2:] if self._channels_first else shape[1:3])
            if isinstance(image_size, int)
        }
        if len(image_sizes) > 1:
            raise UserError(f"{path} takes images that are not square ({shape}); pass its scores as a CSV file instead")
        self._image_size, self._batch_size = (
            min(image_sizes, default=None),
            shape[0] if isinstance(shape[0], int) else None,
        )
        self.has_export_signature = (self._input.name, self._output) == (ONNX_INPUT_NAME, ONNX_OUTPUT_NAME)
        self._pixels = "0-255" if self.has_export_signature else pixels or ""
        if self._pixels not in PIXEL_NORMALIZATIONS:
            raise UserError(
                f"{path} does not record its input normalization; "
                f"add --pixels with one of {', '.join(PIXEL_NORMALIZATIONS)}"
            )

    def score_samples(self, samples: Samples, distributed: DistributedContext) -> np.ndarray:
        """Return the fake probability of each of `samples`. Every rank must call this."""
        local_samples, image_size = (
            samples[distributed.get_rank_slice(len(samples))],
            self._image_size or samples.sets[0].manifest.size,
        )
        outputs = []
        loader = FaceLoader(image_size, torch.device("cpu"), distributed.core_count, decoded_size=image_size)
        with closing(loader), create_progress_bar(distributed.is_main) as bar:
            task = bar.add_task("evaluate", total=len(local_samples), note="")
            for faces in loader.iter_sequential_batches(local_samples, self._batch_size or DEFAULT_BATCH_SIZE):
                outputs.append(self._run_batch(faces.permute(0, 2, 3, 1).numpy()))
                bar.advance(task, len(faces))
        return self._to_probabilities(
            np.concatenate(
                [output for rank_outputs in distributed.all_gather_object(outputs) for output in rank_outputs]
            )
        )

    def _run_batch(self, faces: np.ndarray) -> np.ndarray:
        mean, std = PIXEL_NORMALIZATIONS[self._pixels]
        images: Any = (faces / 255 - np.asarray(mean)) / np.asarray(std)
        images = np.resize(images, (self._batch_size or len(faces), *faces.shape[1:])).astype(
            INPUT_DTYPES[self._input.type]
        )
        feed = {self._input.name: images.transpose(0, 3, 1, 2) if self._channels_first else images}
        try:
            (output,) = self._session.run([self._output], feed)
            return np.asarray(output, float).reshape(len(images), -1)[: len(faces)]
        except Exception as error:
            raise UserError(f"inference with {self._path} failed ({describe_error(error)}); export it again") from error

    def _to_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Convert `outputs`, which are logits or probabilities, to fake probabilities.

        Pass the outputs of all faces at once: the logits of a single batch may all lie in [0, 1].
        """
        if outputs.shape[1] > 2 or not np.isfinite(outputs).all():
            raise UserError(
                f"{self._path} must output one finite value per face (fake) or two (real, fake), but outputs "
                f"{outputs.shape[1]}, with {np.count_nonzero(~np.isfinite(outputs))} non-finite overall; fix its output"
            )
        in_unit_range = ((outputs >= 0) & (outputs <= 1)).all()
        if outputs.shape[1] == 1:
            return outputs[:, 0] if in_unit_range else expit(outputs[:, 0])
        return (
            outputs[:, 1]
            if in_unit_range and np.allclose(outputs.sum(1), 1, atol=0.01)
            else expit(np.diff(outputs)[:, 0])
        )
