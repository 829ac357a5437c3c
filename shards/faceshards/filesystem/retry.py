"""The retry policy of every network transfer."""

import socket
import ssl
from collections.abc import Callable

import tenacity

from faceshards.errors import list_causes

RETRY_TIMEOUT_SECONDS = 120.0
"""No attempt starts later than this after the first one."""
FIRST_CONTACT_TIMEOUT_SECONDS = 15.0
"""Applies to a server that has not yet answered, whose address may be mistyped."""
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.2, 10.0
TRANSIENT_CLIENT_STATUSES = (408, 425, 429)
PERMANENT_ERRORS = FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, ValueError, ImportError
PERMANENT_ERROR_NAMES = "NoCredentialsError", "OfflineModeIsEnabled", "ParamValidationError"
"""Classes of botocore and huggingface_hub, which this package does not import."""


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status that an error of aiohttp, gcsfs, requests, httpx or botocore carries."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    # aiohttp's parse errors also have a `code`, which is 400 for a truncated body.
    attribute = "code" if type(error).__module__.startswith("gcsfs") else "status"
    status = getattr(response, "status_code", None) or getattr(error, attribute, None)
    return status if isinstance(status, int) and status >= 400 else None


def is_transient(error: BaseException) -> bool:
    """Return whether a transfer that raised `error` may succeed when it is repeated."""
    causes = list_causes(error)
    if status := next(filter(None, map(get_http_status, causes)), None):
        return status >= 500 or status in TRANSIENT_CLIENT_STATUSES
    root_cause = causes[-1]
    if isinstance(root_cause, socket.gaierror):
        return root_cause.errno == socket.EAI_AGAIN
    is_permanent = isinstance(root_cause, PERMANENT_ERRORS) or type(root_cause).__name__ in PERMANENT_ERROR_NAMES
    return isinstance(error, Exception) and not is_permanent


def call_with_retries[T](
    transfer: Callable[[], T],
    timeout_seconds: float | None = None,
    should_retry: Callable[[BaseException], bool] = is_transient,
) -> T:
    """Call `transfer` with exponential backoff and jitter. After `timeout_seconds`, raise its last error."""
    policy = tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        wait=tenacity.wait_random_exponential(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS),
        stop=tenacity.stop_before_delay(min(RETRY_TIMEOUT_SECONDS, timeout_seconds or RETRY_TIMEOUT_SECONDS)),
        reraise=True,
    )
    return policy(transfer)
