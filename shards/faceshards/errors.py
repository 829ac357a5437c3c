"""Exception types and error formatting."""


class UserError(Exception):
    """An error that the user can fix. It is printed without a traceback, as one line: the cause, then the remedy."""


class UnreadableInputError(Exception):
    """An input cannot be used. The message is the skip reason that is reported with its path."""


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chain of explicit causes, the root cause last."""
    causes = [error]
    while causes[-1].__cause__ and causes[-1].__cause__ not in causes:
        causes.append(causes[-1].__cause__)
    return causes


def describe_error(error: BaseException, max_length: int = 300) -> str:
    """Return the type and message of `error` and of its root cause, on one line."""
    descriptions = (
        " ".join(f"{type(cause).__name__}: {cause}".split()).removesuffix(":")[:max_length]
        for cause in (error, list_causes(error)[-1])
    )
    return ", caused by ".join(dict.fromkeys(descriptions))


def get_skip_reason(error: UnreadableInputError | OSError) -> str:
    return f"cannot read the file: {error.strerror}" if isinstance(error, OSError) else str(error)
