"""JPEG decoding with DALI, on the GPU or the CPU. The loader feeds the pipeline in step order."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import feed_ndarray
from torch import Tensor

from supcon_mpl.data.loading.opencv_reader import crop_and_resize
from supcon_mpl.data.selection.samples import MAX_CHUNK_FACES, Window

if TYPE_CHECKING:
    from supcon_mpl.data.loading.readers import DecodeFunction


@pipeline_def
def _build_cpu_pipeline() -> Any:
    """Decode without resizing: torch resizes in a quarter of the time."""
    return fn.decoders.image(fn.external_source(name="jpegs"), jpeg_fancy_upsampling=True, affine=False)


@pipeline_def
def _build_gpu_pipeline(decoded_size: int) -> Any:
    jpegs, starts, ends = (fn.external_source(name=name) for name in ("jpegs", "starts", "ends"))
    faces = fn.decoders.image(jpegs, device="mixed", jpeg_fancy_upsampling=True, affine=False)
    return fn.resize(
        faces, size=(decoded_size, decoded_size), roi_start=starts, roi_end=ends, roi_relative=True,
        interp_type=types.DALIInterpType.INTERP_LINEAR, antialias=True,
    )  # fmt: skip


class DaliReader:
    def __init__(self, decoded_size: int, thread_count: int, device: torch.device) -> None:
        self.name = f"DALI, decoding on the {'GPU' if device.type == 'cuda' else 'CPU'}"
        self._decoded_size, self._thread_count, self._device = decoded_size, thread_count, device

    def create_decoder(self) -> "DecodeFunction":
        """Build a pipeline that runs only when fed, so that the loader can keep it idle during CUDA graph capture."""
        options = {"batch_size": MAX_CHUNK_FACES, "num_threads": self._thread_count, "prefetch_queue_depth": 1}
        if self._device.type == "cpu":
            return partial(self._decode_on_cpu, _build_cpu_pipeline(device_id=None, **options))
        return partial(
            self._decode_on_gpu, _build_gpu_pipeline(self._decoded_size, device_id=self._device.index, **options)
        )

    def _decode_on_cpu(self, pipeline: Any, jpegs: np.ndarray, window: Window) -> Tensor:
        (decoded,) = pipeline.run(jpegs=jpegs)
        return crop_and_resize(
            torch.from_numpy(np.asarray(decoded.as_tensor())).permute(0, 3, 1, 2), window, self._decoded_size
        )

    def _decode_on_gpu(self, pipeline: Any, jpegs: np.ndarray, window: Window) -> Tensor:
        left, top, right, bottom = window
        starts, ends = (np.full((len(jpegs), 2), corner, np.float32) for corner in ((top, left), (bottom, right)))
        (decoded,) = pipeline.run(jpegs=jpegs, starts=starts, ends=ends)
        faces = torch.empty(
            len(jpegs), self._decoded_size, self._decoded_size, 3, dtype=torch.uint8, device=self._device
        )
        # Copy, because freeing a DLPack tensor from DALI synchronizes the device.
        stream = torch.cuda.current_stream(self._device)
        feed_ndarray(decoded.as_tensor(), faces, stream)
        stream.synchronize()  # DALI reuses its buffer
        return faces.permute(0, 3, 1, 2)
