"""Lookup and parsing of recipes, protocols, profiles and `key.path=value` overrides. Keys are not validated here."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from supcon_mpl.common.errors import UserError

Overrides = Iterable[str] | Mapping[str, Any]
"""Strings such as `seed=1`, or a mapping of keys to values."""


def get_bundle_directory() -> Path:
    """Return the directory that contains `configs/`: inside the package in a wheel, else the repository root."""
    package = Path(__file__).parents[1]
    return package / "bundle" if (package / "bundle").is_dir() else package.parents[1]


def list_bundled_files(kind: str) -> dict[str, Path]:
    """Return the YAML files in the bundled `configs/<kind>/`, by stem."""
    return {path.stem: path for path in sorted((get_bundle_directory() / "configs" / kind).glob("*.yaml"))}


def find_yaml_file(kind: str, name: str, search_directory: Path = Path()) -> Path:
    """Return the file `name` in `search_directory` if it exists, else the bundled file of this `kind` and `name`."""
    if (search_directory / name).is_file():
        return search_directory / name
    bundled_files = list_bundled_files(kind)
    if name not in bundled_files:
        raise UserError(f"'{name}' is not a file, nor among the bundled {kind}; use one of {', '.join(bundled_files)}")
    return bundled_files[name]


def flatten_dict(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten_dict(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


class _StrictLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys. PyYAML keeps the last, which would silently drop an entire section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"duplicate key '{key.value}'", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.load(path.read_bytes(), _StrictLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}; fix that line") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} contains no settings; write them as 'key: value' lines")
    return tree


def read_recipe(path: Path, descendants: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    """Return the settings of each file in the `extends:` chain of `path`, the earliest ancestor first."""
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself; remove one 'extends:' from the chain")
    values = flatten_dict(read_yaml(path))
    parent = values.pop("extends", None)
    if parent is None:
        return {path: values}
    return read_recipe(find_yaml_file("recipes", str(parent), path.parent), (*descendants, path.resolve())) | {
        path: values
    }


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Parse `overrides` into dotted keys and values.

    Values stay strings for pydantic to convert, so a directory named `007` or `no` keeps its name.
    """
    if isinstance(overrides, Mapping):
        return flatten_dict(overrides)
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not a setting; write it as key=value, such as seed=1")
        if text.startswith("[") and text.endswith("]"):
            values[key] = [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
        else:
            values[key] = None if text in ("", "null") else text
    return values
