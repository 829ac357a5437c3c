"""A detector as MLflow models, with no pickle: one for aligned crops, and one for images and videos."""

import shutil
import warnings
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from supcon_mpl.models.store import MODEL_FILES

LOADER_MODULE = "supcon_mpl.inference.serving"
"""Exported models name this module, so it keeps its name."""


def save_mlflow_model(onnx_path: Path, output_directory: Path, has_external_data: bool) -> None:
    """Save `onnx_path` as an MLflow model, which is served with neither PyTorch nor this package."""
    import mlflow.onnx
    import onnx
    from mlflow.models import ModelSignature
    from mlflow.types import Schema, TensorSpec

    def build_schema(value: Any) -> Schema:
        shape = [dimension.dim_value or -1 for dimension in value.type.tensor_type.shape.dim]
        return Schema([TensorSpec(np.dtype("float32"), shape, value.name)])

    graph = onnx.load(onnx_path)
    mlflow.onnx.save_model(
        graph,
        str(output_directory),
        signature=ModelSignature(build_schema(graph.graph.input[0]), build_schema(graph.graph.output[0])),
        pip_requirements=["onnx", "onnxruntime"],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=has_external_data,
        location=f"{onnx_path.name}.data",
    )


def save_media_model(model_directory: Path, output_directory: Path) -> None:
    """Save a copy of `model_directory` as an MLflow pyfunc model, which this package serves as `predict` would."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    with TemporaryDirectory(dir=output_directory.parent) as temporary_directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # an example would contain a person's face
        data_directory = Path(temporary_directory, "model")
        data_directory.mkdir()
        for name in MODEL_FILES:
            shutil.copyfile(model_directory / name, data_directory / name)
        mlflow.pyfunc.save_model(
            str(output_directory),
            loader_module=LOADER_MODULE,
            data_path=str(data_directory),
            signature=ModelSignature(Schema([ColSpec("string", "file"), ColSpec("string", "name", required=False)])),
            pip_requirements=[f"supcon-mpl=={version('supcon-mpl')}"],
        )
