"""Upload of a run's artifacts to MLflow."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from faceshards.filesystem.retry import call_with_retries, is_transient
from supcon_mpl.common.console import print_warning
from supcon_mpl.tracking.store import TIMEOUT_VARIABLE, create_client, describe_failure
from supcon_mpl.tracking.uploader import get_trusted_store_uri, hash_store_uri, read_state

MIN_UPLOAD_TIMEOUT_SECONDS, MIN_UPLOAD_BYTES_PER_SECOND = 60, 10**6


@contextmanager
def _extend_request_timeout(directory: Path) -> Iterator[None]:
    """Scale MLflow's timeout to `directory`: a proxying server answers only once it has stored the entire file."""
    byte_count = sum(path.stat().st_size for path in directory.rglob("*"))
    previous_timeout = os.environ[TIMEOUT_VARIABLE]
    upload_timeout = MIN_UPLOAD_TIMEOUT_SECONDS + byte_count // MIN_UPLOAD_BYTES_PER_SECOND
    os.environ[TIMEOUT_VARIABLE] = str(max(int(previous_timeout), upload_timeout))
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = previous_timeout


def upload_artifacts(run_directory: Path, write: Callable[[Path], None]) -> None:
    """Upload the files that `write` puts in an empty directory, as artifacts of the run in `run_directory`.

    `write` is called only if the store is up to date with the run's records.
    """
    state, uri = read_state(run_directory), get_trusted_store_uri(run_directory)
    if uri is None or state.store_is_behind or hash_store_uri(uri) not in state.stores:
        return
    try:
        with TemporaryDirectory(prefix="supcon-mpl-") as directory:
            write(Path(directory))
            upload = partial(create_client(uri).log_artifacts, state.stores[hash_store_uri(uri)].run_id, directory)
            with _extend_request_timeout(Path(directory)):
                call_with_retries(upload, should_retry=lambda error: uri.startswith("http") and is_transient(error))
    except Exception as error:  # each store backend raises different exception types
        print_warning(
            f"MLflow artifact upload failed ({describe_failure(error, uri)}); no data is lost: "
            "run the same command to upload them again"
        )
