"""Train, score and compare deepfake face detectors."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from faceshards.errors import UserError
from faceshards.options import ShardOptions
from supcon_mpl.api import adapt, compare, evaluate, evaluate_each, experiment, export, predict, shard, train

if TYPE_CHECKING:
    from supcon_mpl.config.schema import OstOptions
    from supcon_mpl.inference.prediction import Prediction
    from supcon_mpl.inference.predictor import Predictor

__all__ = [
    "OstOptions", "Prediction", "Predictor", "ShardOptions", "UserError",
    "adapt", "compare", "evaluate", "evaluate_each", "experiment", "export", "predict", "shard", "train",
]  # fmt: skip
_LAZY_ATTRIBUTE_MODULES = {
    "OstOptions": "config.schema",
    "Prediction": "inference.prediction",
    "Predictor": "inference.predictor",
}

# These libraries read these environment variables at import time.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")


def __getattr__(name: str) -> Any:
    if name not in _LAZY_ATTRIBUTE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_ATTRIBUTE_MODULES[name]}"), name)
