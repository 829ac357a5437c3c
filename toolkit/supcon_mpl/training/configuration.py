"""Build a validated `Config` from a recipe's YAML, its `extends:` chain and `key.path=value` overrides."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config
from supcon_mpl.config.yaml_files import Overrides, find_yaml_file, flatten_dict, parse_overrides, read_recipe
from supcon_mpl.methods.base import Method
from supcon_mpl.methods.registry import METHODS, find_method, get_method_defaults

DEFAULTS = flatten_dict(Config().model_dump())
DEFAULTS |= {key: value for method in METHODS.values() for key, value in get_method_defaults(method).items()}


def get_method_class(values: Mapping[str, Any]) -> type[Method]:
    return find_method(str(values.get("method.name", DEFAULTS["method.name"])))


def merge_layers(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge `layers` of dotted settings; later ones take precedence.

    A method without an unlabeled stream fills `batch.unlabeled` with labeled samples, so that its batch size matches
    the other methods'. For such a method, a layer that sets only `batch.labeled` sets the total size.
    """
    values: dict[str, Any] = {}
    only_labeled_is_set = False
    for layer in layers:
        values |= layer
        if "batch.labeled" in layer or "batch.unlabeled" in layer:
            only_labeled_is_set = "batch.unlabeled" not in layer
    if only_labeled_is_set and "unlabeled" not in get_method_class(values).streams:
        values["batch.unlabeled"] = 0
    return values


def build_config(values: Mapping[str, Any]) -> Config:
    """Validate the dotted `values`. Keys of other bundled methods are ignored, so recipes can extend each other."""
    method, tree = get_method_class(values), dict[str, Any]()
    method_defaults = get_method_defaults(method)
    for key, value in values.items():
        if key not in DEFAULTS and key not in method_defaults:
            if value is None and key in Config.model_fields:  # a section with every line commented out
                continue
            nearest = get_close_matches(key.lower(), DEFAULTS | method_defaults, n=1, cutoff=0)[0]
            raise UserError(f"unknown setting '{key}'; did you mean '{nearest}'?")
        section, _, name = key.rpartition(".")
        if section != "method" or key in method_defaults:
            (tree.setdefault(section, {}) if section else tree)[name] = value
    settings = _validate_section(method.Settings, tree.get("method", {}), ["method"])
    return _validate_section(Config, tree | {"method": settings}, [])


def _validate_section(section: type[BaseModel], tree: Mapping[str, Any], parent_keys: list[str]) -> Any:
    try:
        return section.model_validate(tree)
    except ValidationError as error:
        failures = error.errors()
        keys = [".".join(map(str, [*parent_keys, *failure["loc"]][:2])) for failure in failures]
        expected = " or ".join(failure["msg"] for failure, key in zip(failures, keys, strict=True) if key == keys[0])
        raise UserError(
            f"bad value for {keys[0]}: {expected.replace('Input should', 'it should').removeprefix('Value error, ')}"
        ) from error


def load_config(recipe: str, overrides: Overrides = ()) -> Config:
    layers = [*read_recipe(find_yaml_file("recipes", recipe)).values(), parse_overrides(overrides)]
    return build_config(merge_layers(layers))


def override_config(config: Config, values: Mapping[str, Any]) -> Config:
    return build_config(flatten_dict(config.model_dump()) | dict(values))
