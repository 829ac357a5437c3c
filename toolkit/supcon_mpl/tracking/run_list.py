"""A saved view of MLflow's run list with AUC columns. The default view shows no metric."""

import json
import re
from collections.abc import Iterable
from typing import Any

VIEW_TAG = "mlflow.sharedViewState.auc"
AUC_METRIC_PATTERN = re.compile(r"auc/[^/]+/[^/]+/video")
FIRST_COLUMNS = ["attributes.`Dataset`", "tags.`method`"]
MAX_COLUMNS = 16


def add_auc_columns(client: Any, run_id: str) -> None:
    """Add a video AUC column to the saved view for each test set of the run `run_id`."""
    run = client.get_run(run_id)
    experiment = client.get_experiment(run.info.experiment_id)
    existing_columns = _parse_columns(experiment.tags.get(VIEW_TAG))
    columns = list(dict.fromkeys([*existing_columns, *FIRST_COLUMNS, *_select_auc_columns(run.data.metrics)]))[
        :MAX_COLUMNS
    ]
    if len(columns) > max(len(existing_columns), len(FIRST_COLUMNS)):
        state = json.dumps({"selectedColumns": columns})
        view = {"name": "AUC", "createdAt": experiment.creation_time, "state": state}
        client.set_experiment_tag(experiment.experiment_id, VIEW_TAG, json.dumps(view))


def _select_auc_columns(metrics: Iterable[str]) -> list[str]:
    return [f"metrics.`{name}`" for name in sorted(metrics) if AUC_METRIC_PATTERN.fullmatch(name)]


def _parse_columns(view: str | None) -> list[str]:
    try:
        return list(json.loads(json.loads(view or "")["state"])["selectedColumns"])
    except (ValueError, KeyError, TypeError):
        return []
