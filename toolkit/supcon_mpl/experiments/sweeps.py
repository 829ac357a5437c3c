"""Hyperparameter sweeps: one run per value of a setting, of which validation AUC selects one."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from supcon_mpl.common.errors import UserError
from supcon_mpl.methods.registry import get_method_defaults
from supcon_mpl.models.store import load_settings
from supcon_mpl.training.configuration import DEFAULTS, get_method_class


def find_swept_settings(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the distinct values of each swept setting in `values`.

    A setting that takes a list is swept by a list of lists. Another method's setting is not swept for this one.
    """
    method_defaults = get_method_defaults(get_method_class(values))
    defaults = {key: value for key, value in DEFAULTS.items() if not key.startswith("method.")} | method_defaults
    swept_values = {}
    for key, value in values.items():
        if key in defaults and isinstance(value, list):
            if isinstance(defaults[key], list | tuple) and not any(isinstance(item, list) for item in value):
                continue
            if not value:
                raise UserError(f"{key} is an empty list; give it a value, or several to sweep")
            if key == "validation.samples":
                raise UserError(
                    f"cannot sweep validation.samples={value}: all runs of a sweep must be validated on the same "
                    "faces; pass one value"
                )
            swept_values[key] = [item for index, item in enumerate(value) if item not in value[:index]]
    return swept_values


def expand_variants(swept_values: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield every combination of `swept_values`, or one empty variant if nothing is swept."""
    return (dict(zip(swept_values, combination, strict=True)) for combination in product(*swept_values.values()))


def describe_variant(variant: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in variant.items())


def load_validation_aucs(runs: Sequence[Path]) -> list[float]:
    return [load_settings(run).val_auc or 0 for run in runs]
