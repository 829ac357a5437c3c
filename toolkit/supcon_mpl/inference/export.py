"""Export of a model as safetensors, ONNX and two MLflow models. No format uses pickle."""

import contextlib
import io
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.config.schema import OstOptions
from supcon_mpl.data.transforms.augment import compute_decoded_size, create_plain_view
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.inference.significance import get_significance_test
from supcon_mpl.models.statistics import STATISTICS_FILE
from supcon_mpl.models.store import (
    SETTINGS_FILE,
    WEIGHTS_FILE,
    DecisionThreshold,
    SeenGroups,
    StoredModel,
    find_model,
    load_model,
)
from supcon_mpl.tracking.flavors import save_media_model, save_mlflow_model

MODEL_CARD_FILE, ONNX_FILE = "README.md", "model.onnx"
MLFLOW_CROPS_DIRECTORY, MLFLOW_MEDIA_DIRECTORY = "mlflow", "mlflow-media"
ONNX_INPUT_NAME, ONNX_OUTPUT_NAME = "faces", "fake_probability"
MAX_EMBEDDED_WEIGHT_BYTES = 1536 * 2**20
"""Protobuf cannot serialize 2 GiB, so larger weights go to `model.onnx.data` beside the graph."""


class CalibratedDetector(nn.Module):
    """A detector that maps face crops at the decoded size to calibrated fake probabilities."""

    def __init__(self, model: StoredModel) -> None:
        super().__init__()
        self.detector, self.settings = model.detector, model.settings

    def forward(self, faces: Tensor) -> Tensor:
        logits, calibration = self.detector(create_plain_view(faces, self.settings.size)), self.settings.calibration
        return torch.sigmoid(calibration.slope * (logits[:, 1] - logits[:, 0]) + calibration.bias)


def check_export_directory(output_directory: Path) -> None:
    directory = OutputDirectory(output_directory, "export")
    with translate_write_errors(output_directory):
        if directory.is_managed and not directory.has_untracked_files():
            with directory.ensure_marker().create_lock():
                directory.recover_writes()
        if directory.has_untracked_files() or any(
            (output_directory / name).exists() for name in (WEIGHTS_FILE, ONNX_FILE, MODEL_CARD_FILE)
        ):
            raise UserError(f"{output_directory} is not empty; pass a new directory as --out")


def export_model(
    run: Path,
    output_directory: Path,
    model_card: str,
    ost: OstOptions | None = None,
    threshold: DecisionThreshold | None = None,
    threshold_identities: np.ndarray | None = None,
) -> None:
    """Export the model of `run` to `output_directory`.

    With `ost`, the export includes training faces as templates. `threshold_identities`, the groups that `threshold` was
    fitted on, are recorded as seen.
    """
    source, model = find_model(run), load_model(run)
    check_export_directory(output_directory)
    image_size = compute_decoded_size(model.settings.size)
    program = _export_onnx(CalibratedDetector(model).eval(), image_size, model.settings.backbone)
    adapter = OstAdapter.from_model(model, run, ost) if ost else None
    seen_groups = (adapter.model if adapter else model).seen_groups
    if threshold_identities is not None:
        seen_groups |= SeenGroups.from_labeled(threshold_identities[:0], threshold_identities)
    directory = OutputDirectory(output_directory, "export")
    with (
        translate_write_errors(output_directory),
        directory.ensure_marker().create_lock(),
        directory.stage_directory("") as staging_directory,
    ):
        for name in (WEIGHTS_FILE, SETTINGS_FILE):
            shutil.copyfile(source / name, staging_directory / name)
        if (source / STATISTICS_FILE).is_file():
            shutil.copyfile(source / STATISTICS_FILE, staging_directory / STATISTICS_FILE)
        if threshold:
            settings = model.settings.model_copy(
                update={"threshold": threshold, "evidence": get_significance_test(model)}
            )
            (staging_directory / SETTINGS_FILE).write_text(settings.model_dump_json(indent=2), encoding="utf-8")
        seen_groups.save(staging_directory)
        (staging_directory / MODEL_CARD_FILE).write_text(model_card, encoding="utf-8")
        has_external_data = _count_weight_bytes(program) > MAX_EMBEDDED_WEIGHT_BYTES
        program.save(staging_directory / ONNX_FILE, external_data=has_external_data)
        save_mlflow_model(staging_directory / ONNX_FILE, staging_directory / MLFLOW_CROPS_DIRECTORY, has_external_data)
        save_media_model(staging_directory, staging_directory / MLFLOW_MEDIA_DIRECTORY)
        if adapter:
            adapter.save_templates(staging_directory)


def _export_onnx(network: nn.Module, image_size: int, backbone: str) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            program: Any = torch.onnx.export(
                network, (torch.zeros(2, 3, image_size, image_size),), input_names=[ONNX_INPUT_NAME],
                output_names=[ONNX_OUTPUT_NAME], dynamic_shapes=({0: "batch"},), verbose=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"{backbone} cannot be exported to ONNX ({describe_error(error)}); distribute RUN/model instead"
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _count_weight_bytes(program: Any) -> int:
    return sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
