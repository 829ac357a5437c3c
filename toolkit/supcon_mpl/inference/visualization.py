"""Visualization of a prediction: the highest-scoring frame, an occlusion map of the face, and the score timeline."""

import warnings
import zlib
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from faceshards.filesystem.outputs import OutputDirectory
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.files import slugify_name
from supcon_mpl.common.plotting import COLORS, STYLE
from supcon_mpl.inference.prediction import FaceObservation, Prediction

OCCLUSION_GRID_SIZE = 7
MAX_IMAGE_SIZE = 1200


def draw_prediction(
    prediction: Prediction,
    top_observation: FaceObservation,
    frame: np.ndarray,
    face: Tensor,
    occlusion_map: np.ndarray,
    directory: Path,
) -> Path:
    """Write a PNG to `directory` and return its path. `frame`, `face` and `occlusion_map` show `top_observation`."""
    is_video = top_observation.seconds is not None
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a file name in a script that the font lacks
        figure = Figure((9, 6.2 if is_video else 4.2))
        layout: Any = [["frame", "face"], ["time", "time"]][: 1 + is_video]
        axes = figure.subplot_mosaic(layout, height_ratios=[2, 1][: 1 + is_video], width_ratios=[3, 2])
        name = Path(prediction.path).name[-60:]
        figure.suptitle(
            f"{name}: {prediction.verdict}, {prediction.fake_probability:.2f} (evidence, not proof)", size=11
        )
        _draw_frame(axes["frame"], frame, top_observation.frame, prediction)
        _draw_heatmap(axes["face"], face[0].mean(0).numpy(), occlusion_map)
        if is_video:
            _draw_timeline(axes["time"], prediction, top_observation.seconds)
        # The hash distinguishes files with the same name, and inputs without a path.
        source = frame.tobytes() if name.startswith("<input ") else bytes(Path(prediction.path).absolute())
        output_path = directory / f"{slugify_name(name)}-{zlib.crc32(source):08x}.png"
        try:
            output_directory = OutputDirectory(directory, "pictures")
            with output_directory.ensure_marker().stage_file(output_path.name) as temporary_path:
                figure.savefig(temporary_path, dpi=120, metadata={"Software": None})
        except OSError as error:
            raise UserError(
                f"cannot write {output_path} ({error.strerror}); pass another directory as --pictures"
            ) from error
    return output_path


def _get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def _draw_frame(axes: Any, pixels: np.ndarray, frame_number: int, prediction: Prediction) -> None:
    stride = -(-max(pixels.shape) // MAX_IMAGE_SIZE)
    axes.imshow(pixels[::stride, ::stride], extent=(0, pixels.shape[1], pixels.shape[0], 0))
    for index, person in enumerate(prediction.faces):
        for observation in (candidate for candidate in person.timeline if candidate.frame == frame_number):
            left, top, right, bottom = observation.box
            axes.add_patch(
                Rectangle((left, top), right - left, bottom - top, fill=False, color=_get_color(index), lw=2)
            )
            label, box = (
                f"face {index + 1}: {observation.fake_probability:.2f}",
                {"color": _get_color(index), "pad": 1.5},
            )
            corner = max(0, left), min(bottom, len(pixels))
            axes.annotate(label, corner, (1, -4), textcoords="offset points", color="white", va="top", bbox=box)
    axes.set_axis_off()


def compute_occlusion_map(face: Tensor, score_faces: Callable[[Tensor], np.ndarray]) -> np.ndarray:
    """Return the drop in fake probability when each patch is set to its mean color. This works with any backbone."""
    edges = np.linspace(0, face.shape[-1], OCCLUSION_GRID_SIZE + 2).round().astype(int)
    occluded = face.repeat(OCCLUSION_GRID_SIZE * OCCLUSION_GRID_SIZE, 1, 1, 1)
    for copy, (row, column) in zip(occluded, product(range(OCCLUSION_GRID_SIZE), repeat=2), strict=True):
        patch = copy[:, edges[row] : edges[row + 2], edges[column] : edges[column + 2]]
        patch[:] = patch.mean((1, 2), keepdim=True)
    scores = np.concatenate([score_faces(batch) for batch in (face, *occluded.split(2 * OCCLUSION_GRID_SIZE))])
    return (scores[0] - scores[1:]).reshape(OCCLUSION_GRID_SIZE, OCCLUSION_GRID_SIZE)


def _draw_heatmap(axes: Any, face: np.ndarray, occlusion_map: np.ndarray) -> None:
    color_limit, inset = max(0.02, np.abs(occlusion_map).max()), 0.5 / (OCCLUSION_GRID_SIZE + 1)
    axes.imshow(face, cmap="gray", extent=(0, 1, 1, 0))
    extent = inset, 1 - inset, 1 - inset, inset
    heatmap = axes.imshow(
        occlusion_map,
        cmap="RdBu_r",
        vmin=-color_limit,
        vmax=color_limit,
        alpha=0.55,
        extent=extent,
        interpolation="bicubic",
    )
    axes.set(xlim=(0, 1), ylim=(1, 0), title="Red indicates fake")
    axes.set_axis_off()
    axes.figure.colorbar(heatmap, label="probability drop when occluded", shrink=0.7)


def _draw_timeline(axes: Any, prediction: Prediction, marker_seconds: float | None) -> None:
    for index, person in enumerate(prediction.faces):
        points = zip(
            *((observation.seconds, observation.fake_probability) for observation in person.timeline), strict=True
        )
        axes.plot(*points, ".-", color=_get_color(index), linewidth=1, alpha=1 if person.prominent else 0.4)
        for segment in person.segments or []:
            axes.axvspan(segment.start, segment.end, color=_get_color(index), alpha=0.15, linewidth=0)
    axes.axhline(prediction.threshold, color="gray", linestyle=":")
    axes.axvline(marker_seconds, color="gray", linewidth=0.8)
    axes.set(
        xlabel="seconds (the line marks the frame above; fake segments are shaded)",
        ylabel="fake probability",
        ylim=(0, 1),
    )
