"""A protocol's YAML file, with the command line's overrides."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import ConfigSection, OstOptions, StringList, to_list
from supcon_mpl.config.yaml_files import (
    Overrides,
    find_yaml_file,
    flatten_dict,
    list_bundled_files,
    parse_overrides,
    read_recipe,
    read_yaml,
)
from supcon_mpl.training.configuration import DEFAULTS

PROTOCOL_CONTROLLED_KEYS = {
    "data.labeled": "shards.ROLE",
    "data.unlabeled": "shards.ROLE",
    "data.labeled_domains": "domains.NAME",
    "data.unlabeled_domains": "domains.NAME",
    "data.folds": "folds",
    "data.fold": "folds",
    "method.name": "methods",
}
ALIASES = {"seed": "seeds", "model.backbone": "backbones"}
PLAIN_RECIPES = ("supcon-mpl", "mpl", "supcon", "supervised")
"""Recipes that only select a method. A protocol may override their sizes, which are the paper's."""
TOP_LEVEL_KEYS = ("seeds", "folds", "backbones", "split", "test_samples")
FlatSettings = Annotated[
    dict[str, Any], BeforeValidator(lambda tree: flatten_dict(tree) if isinstance(tree, dict) else tree or {})
]


class DatasetSpec(ConfigSection):
    shards: StringList = Field(min_length=1)
    """Role names: keys of the protocol's `shards`."""
    domains: StringList = []
    """The generators whose fakes are included; by default, all."""


class EvaluationSpec(DatasetSpec):
    reals: StringList = []
    """Roles that add their real faces, if their shards are set."""


class CaseSpec(ConfigSection):
    labeled: DatasetSpec
    unlabeled: DatasetSpec | None = None
    tests: dict[str, EvaluationSpec] = {}
    settings: FlatSettings = {}
    """These override the protocol's settings and the methods'."""


class OstMethodSpec(OstOptions):
    method: str
    """The method whose runs are scored again with OST."""


class ExperimentProtocol(ConfigSection):
    name: str
    description: str = ""
    shards: dict[str, StringList]
    domains: dict[str, StringList] = {}
    seeds: Annotated[list[int], BeforeValidator(to_list), Field(min_length=1)] = [0, 1, 2]
    folds: int | None = Field(default=None, ge=2, le=100)
    backbones: StringList = []
    split: Literal["val", "test"] = "test"
    test_samples: PositiveInt | None = None
    settings: FlatSettings = {}
    methods: dict[str, FlatSettings] = Field(min_length=1)
    """Each has a `recipe`, by default the bundled one of its name, and method-specific settings."""
    adapted: dict[str, OstMethodSpec] = {}
    cases: dict[str, CaseSpec] = Field(min_length=1)
    tests: dict[str, EvaluationSpec] = {}
    """Tests that apply to every case."""
    paper: dict[str, dict[str, dict[str, dict[str, tuple[float, float | None]]]]] = {}
    """Accuracy and balanced accuracy in percent, by backbone, case, test and method."""
    directory: Path = Field(default=Path(), exclude=True)

    def get_locations(self, roles: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(location for role in roles for location in self.shards[role]))

    def get_domain_names(self, dataset: DatasetSpec) -> list[str]:
        return [name for alias in dataset.domains for name in self.domains.get(alias, [alias])]


def load_protocol(name: str, overrides: Overrides = ()) -> ExperimentProtocol:
    path = find_yaml_file("protocols", name)
    base_protocol = _validate_protocol({"name": path.stem} | read_yaml(path) | {"directory": path.parent}, path)
    _check_names(base_protocol, path)
    tree: dict[str, Any] = base_protocol.model_dump() | {"directory": base_protocol.directory}
    user_settings = parse_overrides(overrides)
    for key, value in [*base_protocol.settings.items(), *user_settings.items()]:
        _apply_override(tree, ALIASES.get(key, key), value)
    tree["settings"] = {key: value for key, value in tree["settings"].items() if key not in ALIASES}
    for method in tree["methods"].keys() - base_protocol.methods.keys():
        tree["methods"][method] = _get_preserved_recipe_settings(str(method), base_protocol, user_settings)
    if tree["domains"] != base_protocol.domains:
        tree["paper"] = {}  # the paper's results are for other generators
    return _validate_protocol(tree, "the command line")


def _get_preserved_recipe_settings(
    recipe: str, base_protocol: ExperimentProtocol, user_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings of `recipe` that must take precedence over those of `base_protocol`.

    A recipe added on the command line was not written for this protocol, whose settings would otherwise change it.
    """
    plain_paths = [list_bundled_files("recipes")[name] for name in PLAIN_RECIPES]
    chain = read_recipe(find_yaml_file("recipes", recipe, base_protocol.directory))
    recipe_settings = {
        key: value for path, values in chain.items() if path not in plain_paths for key, value in values.items()
    }
    conflicting_keys = {*base_protocol.settings, "model.backbone"} - {"seed", *user_settings}
    if "backbones" in user_settings:
        conflicting_keys.discard("model.backbone")
    return {key: value for key, value in recipe_settings.items() if key in conflicting_keys}


def _validate_protocol(tree: Mapping[str, Any], source: object) -> ExperimentProtocol:
    try:
        return ExperimentProtocol.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{source}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}; correct that key"
        ) from error


def _check_names(protocol: ExperimentProtocol, path: Path) -> None:
    for name, entry in protocol.adapted.items():
        if entry.method not in protocol.methods or name in protocol.methods:
            raise UserError(
                f"{path}: adapted.{name} needs a name that is not in 'methods:', and a method that is; "
                f"its method is '{entry.method}'"
            )
    for name, case in protocol.cases.items():
        tests = (protocol.tests | case.tests).values()
        datasets = [case.labeled, case.unlabeled or case.labeled, *tests]
        roles = {role for dataset in datasets for role in dataset.shards}.union(*(test.reals for test in tests))
        if unknown := roles - protocol.shards.keys():
            raise UserError(f"{path}: the case {name} uses '{min(unknown)}'; list that role under 'shards:'")


def _apply_override(tree: dict[str, Any], key: str, value: Any) -> None:
    section, _, name = key.partition(".")
    if key in TOP_LEVEL_KEYS:
        tree[key] = value
    elif key == "methods":
        tree[key] = {method: tree[key].get(method, {}) for method in to_list(value)}
    elif key == "cases":
        if unknown := set(to_list(value)) - tree[key].keys():
            raise UserError(f"there is no case '{min(unknown)}'; use some of {', '.join(tree[key])}")
        tree[key] = {case: tree[key][case] for case in to_list(value)}
    elif section in ("shards", "domains") and name in tree[section]:
        tree[section][name] = to_list(value)
    elif key in PROTOCOL_CONTROLLED_KEYS:
        roles = ""
        if PROTOCOL_CONTROLLED_KEYS[key].startswith("shards"):
            roles = f" (its roles are {', '.join(tree['shards'])})"
        raise UserError(f"the protocol sets {key} for each run; use {PROTOCOL_CONTROLLED_KEYS[key]}=...{roles}")
    elif key in DEFAULTS or section == "method":  # each method validates its `method.*` keys
        tree["settings"][key] = value
    else:
        named_keys = (f"{section}.{name}" for section in ("shards", "domains") for name in tree[section])
        nearest = get_close_matches(key, [*TOP_LEVEL_KEYS, "methods", "cases", *named_keys, *DEFAULTS], n=1, cutoff=0)[
            0
        ]
        raise UserError(f"unknown setting '{key}'; did you mean '{nearest}'?")
