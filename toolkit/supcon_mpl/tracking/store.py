"""Selection of the MLflow tracking store, and access to it."""

import itertools
import os
import shlex
import threading
import uuid
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.files import slugify_name

URI_VARIABLE = "MLFLOW_TRACKING_URI"
TIMEOUT_VARIABLE, REQUEST_TIMEOUT_SECONDS = "MLFLOW_HTTP_REQUEST_TIMEOUT", 10
SQLITE_PREFIX = "sqlite:///"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # otherwise the UI opens on its LLM pages
ARTIFACTS_DIRECTORY = "mlartifacts"
RUN_TAG = "supcon_mpl.run"
MAX_METRIC_NAME_LENGTH = 250
_CREATION_LOCK = threading.Lock()
"""Stops the upload threads of an experiment and of its first run from both creating the store and the parent run."""


def choose_uri(configured_uri: str | None, previous_uri: str | None = None) -> str:
    """Return `configured_uri`, else MLFLOW_TRACKING_URI, else `previous_uri`, with a SQLite path made absolute.

    The fallback is the database that `mlflow ui` opens when it is started in the working directory.
    """
    uri = configured_uri or os.environ.get(URI_VARIABLE) or previous_uri or f"{SQLITE_PREFIX}mlflow.db"
    if not uri.startswith(SQLITE_PREFIX):
        return uri
    literal_path = Path(uri.removeprefix(SQLITE_PREFIX))
    if set("%?") & set(str(literal_path.parent)) and literal_path.parent.is_dir():  # as in sqlite:///$PWD/mlflow.db
        return _build_sqlite_uri(literal_path.absolute())
    _, separator, options = uri.partition("?")
    return f"{_build_sqlite_uri(_parse_sqlite_path(uri).absolute())}{separator}{options}"


def _build_sqlite_uri(file: Path) -> str:
    """Return the URI of `file`, escaping "%" and "?", which would otherwise be parsed as URI syntax."""
    return SQLITE_PREFIX + str(file).replace("%", "%25").replace("?", "%3F")


def _parse_sqlite_path(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(SQLITE_PREFIX).partition("?")[0]))


def sanitize_metric_name(name: str) -> str:
    """Make `name` valid for MLflow, which rejects an entire batch if one name has an invalid character."""
    return "/".join(map(slugify_name, name.split("/")))[-MAX_METRIC_NAME_LENGTH:].lstrip("/.")


def get_public_uri(uri: str) -> str | None:
    """Return `uri`, or None if it contains a password."""
    return None if urlsplit(uri).password else uri


def strip_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def format_ui_hint(uri: str) -> str:
    return uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"


def create_client(uri: str) -> Any:
    # MLflow's retries last minutes. The upload loop retries metrics, and `call_with_retries` retries artifacts.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault(TIMEOUT_VARIABLE, str(REQUEST_TIMEOUT_SECONDS))
    from mlflow import MlflowClient

    file = _parse_sqlite_path(uri)
    with _CREATION_LOCK:
        if uri.startswith(SQLITE_PREFIX) and not file.exists():
            # Creating the tables takes seconds, and a kill or a concurrent process would leave them unusable.
            temporary_path = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
            MlflowClient(_build_sqlite_uri(temporary_path)).search_experiments(max_results=1)
            temporary_path.unlink() if file.exists() else temporary_path.rename(file)
        return MlflowClient(uri)


def get_or_create_run(client: Any, experiment: str, token: str, name: str) -> Any:
    """Return the run of `experiment` that is tagged with `token`, or create it with `name`.

    A run id is not a reliable key: it may be lost in a crash, or come from a store that has since been emptied.
    """
    token = uuid.UUID(token).hex
    with _CREATION_LOCK:
        experiment_id = _get_or_create_experiment(client, experiment)
        matching_runs = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{token}'")
        return (
            matching_runs[0]
            if matching_runs
            else client.create_run(experiment_id, tags={RUN_TAG: token}, run_name=name)
        )


def _get_or_create_experiment(client: Any, name: str) -> str:
    """Return the id of the experiment `name`, creating it if needed. If it was deleted, use `name-2` and so on.

    A deleted experiment keeps its name, and restoring it would also restore the runs that the user deleted.
    """
    for candidate in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
        experiment = client.get_experiment_by_name(candidate)
        if experiment is None or experiment.lifecycle_stage == "active":
            break
    if candidate != name:
        _warn_of_deletion(name, candidate)
    if experiment:
        return experiment.experiment_id
    return client.create_experiment(candidate, _get_artifact_location(client.tracking_uri), EXPERIMENT_TAGS)


def _get_artifact_location(uri: str) -> str | None:
    """Return a location next to a SQLite database, or None. MLflow's default is the first run's working directory."""
    if not uri.startswith(SQLITE_PREFIX):
        return None
    return (_parse_sqlite_path(uri).absolute().parent / ARTIFACTS_DIRECTORY).as_uri()


@cache
def _warn_of_deletion(name: str, replacement_name: str) -> None:
    print_warning(f"the MLflow experiment '{name}' was deleted, so runs are logged to '{replacement_name}'")


def describe_failure(error: Exception, uri: str) -> str:
    text, password = " ".join(str(error).split()), urlsplit(uri).password
    if "Max retries exceeded" in text:
        text = f"no response from {urlsplit(uri).netloc.rpartition('@')[2]}: {text.partition('Caused by ')[2]}"
    return (text.replace(password, "***") if password else text)[:200]


def check_store(uri: str) -> None:
    """Raise `UserError` if the store at `uri` is unusable, without creating a database."""
    file = _parse_sqlite_path(uri)
    if uri.startswith(SQLITE_PREFIX) and not file.exists():
        if not os.access(file.parent, os.W_OK):
            raise UserError(f"cannot create {file}; run from a writable directory, or set tracking.uri")
        return
    try:
        create_client(uri).search_experiments(max_results=1)
    except Exception as error:  # each store backend raises different exception types
        raise UserError(
            f"{describe_failure(error, uri)}; check tracking.uri or {URI_VARIABLE}, and start the server with "
            "--host 0.0.0.0 and its name in --allowed-hosts"
        ) from error
