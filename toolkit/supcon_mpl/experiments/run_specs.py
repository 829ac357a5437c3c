"""Expansion of a protocol into its runs."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from supcon_mpl.common.errors import UserError
from supcon_mpl.common.files import slugify_name
from supcon_mpl.config.schema import PROBE, STAGES, Config, OstOptions
from supcon_mpl.config.yaml_files import find_yaml_file, flatten_dict, read_recipe
from supcon_mpl.experiments.protocol import CaseSpec, EvaluationSpec, ExperimentProtocol
from supcon_mpl.experiments.sweeps import describe_variant, expand_variants, find_swept_settings
from supcon_mpl.methods.registry import METHODS, find_method, get_method_defaults
from supcon_mpl.probing.feature_store import FEATURES
from supcon_mpl.training.configuration import DEFAULTS, build_config, get_method_class, merge_layers, override_config
from supcon_mpl.training.resume import select_immutable_settings

MAX_RUNS = 10_000
SHARED_RUNS_DIRECTORY = "teachers"
TEACHER_IGNORED_PREFIXES = ("train.", "finetune.", "data.unlabeled_", "optimizer.average", "validation.keep", "pool.")
PROBE_IGNORED_PREFIXES = (
    *TEACHER_IGNORED_PREFIXES, "pretrain.", "batch.", "optimizer.", "data.paired", "data.forger", "data.self_blend",
    "model.lora_rank", "model.frozen_blocks", "model.sync_batchnorm",
)  # fmt: skip


@dataclass(frozen=True)
class RunSpec:
    """One run. A shared teacher or probe has no tests."""

    case: str
    """The name of the case in the protocol."""
    row: str
    """The name in result tables: `case`, plus the backbone if there are several."""
    method: str
    replicate: str
    directory: Path
    config: Config
    tests: dict[str, EvaluationSpec]
    ost: OstOptions | None = None
    variant: str = ""
    """The swept settings and their values, if the run is part of a sweep."""

    @property
    def name(self) -> str:
        return f"{self.row} / {self.method} / {self.replicate}" + (f" / {self.variant}" if self.variant else "")


def plan_runs(protocol: ExperimentProtocol, output_directory: Path) -> list[RunSpec]:
    """Return the runs of `protocol` ordered by replicate, so that an interrupted experiment has pairs to compare."""
    seeds, folds = dict.fromkeys(protocol.seeds), range(protocol.folds or 1)
    backbones: list[str | None] = [*dict.fromkeys(protocol.backbones)] or [None]
    recipes = _drop_other_methods_settings(
        {method: _resolve_method_settings(protocol, method) for method in protocol.methods}
    )
    swept_values = {method: find_swept_settings(values) for method, values in recipes.items()}
    variant_count = sum(math.prod(map(len, by_key.values())) for by_key in swept_values.values())
    run_count = len(seeds) * len(folds) * len(backbones) * len(protocol.cases) * variant_count
    if run_count > MAX_RUNS:
        raise UserError(
            f"{protocol.name} expands to {run_count:,} runs, but the limit is {MAX_RUNS:,}; split the experiment"
        )
    method_variants = [(method, variant) for method in recipes for variant in expand_variants(swept_values[method])]
    adapted = [(name, entry) for name, entry in protocol.adapted.items() if entry.method in recipes]
    max_validations = min(
        _count_validations(build_config(recipes[method] | variant)) for method, variant in method_variants
    )
    run_specs: dict[Path | tuple[Path, str], RunSpec] = {}
    for seed, fold, backbone, (name, case), (method, variant) in product(
        seeds, folds, backbones, protocol.cases.items(), method_variants
    ):
        values = recipes[method] | variant | case.settings | _resolve_data_settings(protocol, case)
        values["data.feature_cache"] = values.get("data.feature_cache") or output_directory / FEATURES
        values |= {"data.folds": protocol.folds, "data.fold": fold}
        if backbone and "model.backbone" not in protocol.methods[method]:
            values["model.backbone"] = backbone
        config = build_config(values | {"seed": seed})
        row = f"{name}, {backbone}" if len(backbones) > 1 else name
        replicate = f"seed {seed}" + (f" fold {fold}" if protocol.folds else "")
        directory = output_directory / "runs" / slugify_name(row) / slugify_name(method) / replicate.replace(" ", "-")
        if variant:  # use the validated values, so that 1e-3 and 0.001 are one run
            validated = flatten_dict(config.model_dump())
            variant = {key: validated[key] for key in variant}
            digest = hashlib.sha256(describe_variant(variant).encode()).hexdigest()[:6]
            directory = directory.with_name(
                f"{directory.name}-{slugify_name('_'.join(map(str, variant.values())))}-{digest}"
            )
        if directory in run_specs:
            raise UserError(
                f"two runs would share {directory}; give the cases and methods names that differ in letters or digits"
            )
        tests = {key: test for key, test in (protocol.tests | case.tests).items() if has_shards(protocol, test)}
        config = _limit_validations(_merge_stages(config), max_validations)
        full_run = RunSpec(name, row, method, replicate, directory, config, tests, variant=describe_variant(variant))
        for run_spec in _split_shared_runs(full_run, case, output_directory):
            run_specs.setdefault(run_spec.directory, run_spec)
        for title, entry in adapted:
            if entry.method == method:
                run_specs[directory, title] = replace(run_specs[directory], method=title, ost=entry)
    return list(run_specs.values())


def has_shards(protocol: ExperimentProtocol, test: EvaluationSpec) -> bool:
    return all(protocol.shards[role] for role in test.shards)


def _resolve_method_settings(protocol: ExperimentProtocol, method: str) -> dict[str, Any]:
    method_settings = dict(protocol.methods[method])
    recipe = read_recipe(find_yaml_file("recipes", str(method_settings.pop("recipe", method)), protocol.directory))
    # Evaluate the student, even where `train` would select its teacher as the final model.
    experiment_defaults = {"tracking.experiment": protocol.name, "validation.deliver": "student"}
    return merge_layers([*recipe.values(), experiment_defaults, protocol.settings, method_settings])


def _drop_other_methods_settings(recipes: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Remove from each recipe the `method.*` settings that only other methods in `recipes` define."""
    keys_by_method = {name: get_method_defaults(get_method_class(values)).keys() for name, values in recipes.items()}
    all_method_keys = set().union(*keys_by_method.values())
    return {
        name: {key: value for key, value in values.items() if key in keys_by_method[name] or key not in all_method_keys}
        for name, values in recipes.items()
    }


def _resolve_data_settings(protocol: ExperimentProtocol, case: CaseSpec) -> dict[str, Any]:
    unlabeled = case.unlabeled or case.labeled
    return {
        "data.labeled": protocol.get_locations(case.labeled.shards),
        "data.labeled_domains": protocol.get_domain_names(case.labeled),
        "data.unlabeled": protocol.get_locations(unlabeled.shards),
        "data.unlabeled_domains": protocol.get_domain_names(unlabeled),
    }


def _merge_stages(config: Config) -> Config:
    """Give a method without a teacher the same total steps in one stage, so that its optimizer is never reset."""
    if find_method(config.method.name).teacher_method:
        return config
    steps = sum(getattr(config, stage).steps for stage in STAGES)
    return override_config(config, {"pretrain.steps": 0, "train.steps": steps, "finetune.steps": 0})


def _get_last_stage_steps(config: Config) -> int:
    return config.finetune.steps or config.train.steps or config.pretrain.steps


def _count_validations(config: Config) -> float:
    """Return the number of validations among which the run selects its model; infinity if it keeps the last."""
    if config.validation.keep != "best":
        return math.inf
    return max(1, math.ceil(_get_last_stage_steps(config) / config.validation.every))


def _limit_validations(config: Config, max_validations: float) -> Config:
    """Space at most `max_validations` validations evenly over the last stage.

    The best of more validations scores higher by chance alone, so every method gets the same number.
    """
    if config.validation.keep != "best" or _count_validations(config) <= max_validations:
        return config
    return override_config(config, {"validation.every": math.ceil(_get_last_stage_steps(config) / max_validations)})


def _split_shared_runs(run_spec: RunSpec, case: CaseSpec, output_directory: Path) -> Iterator[RunSpec]:
    """Yield the shared probe and teacher that `run_spec` starts from, if any, then the run itself.

    A probe that is followed by training steps or an adaptation becomes a separate run, from which all methods start.
    """
    config = run_spec.config
    has_steps = any(getattr(config, stage).steps for stage in STAGES)
    if config.probe.fit and (has_steps or find_method(config.method.name).analyzes_pool):
        values = {
            key: value for key, value in flatten_dict(config.model_dump()).items() if not key.startswith("method.")
        }
        values |= {key: value for key, value in DEFAULTS.items() if key.startswith(PROBE_IGNORED_PREFIXES)}
        probe_config = build_config(
            values | {"method.name": "supervised", "model.tune": "head", "model.teacher_init": None}
        )
        directory = _get_shared_run_directory(PROBE, probe_config, case, DEFAULTS, output_directory)
        yield RunSpec(run_spec.case, run_spec.row, PROBE, run_spec.replicate, directory, probe_config, {})
        run_spec = replace(run_spec, config=override_config(config, {"probe.fit": False, "model.init": str(directory)}))
    yield from _split_teacher_run(run_spec, case, output_directory)


def _get_shared_run_directory(
    name: str, config: Config, case: CaseSpec, defaults: dict[str, Any], output_directory: Path
) -> Path:
    """Return a directory named by a hash of everything that the shared run depends on."""
    roles = case.labeled.shards, (case.unlabeled or case.labeled).shards
    settings = normalize_init_path(
        select_immutable_settings(flatten_dict(config.model_dump())), output_directory
    ).items()
    # Only what differs from the defaults, so that a release with a new setting finds the same run.
    identity = json.dumps([roles, {key: value for key, value in settings if value != defaults[key]}], sort_keys=True)
    return output_directory / SHARED_RUNS_DIRECTORY / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def normalize_init_path(settings: dict[str, Any], output_directory: Path) -> dict[str, Any]:
    """Replace a shared run's path in `model.init` with its name, so that `output_directory` may move."""
    init_path = settings["model.init"]
    if init_path and Path(init_path).parent == output_directory / SHARED_RUNS_DIRECTORY:
        return settings | {"model.init": Path(init_path).name}
    return dict(settings)


def _split_teacher_run(run_spec: RunSpec, case: CaseSpec, output_directory: Path) -> Iterator[RunSpec]:
    """Yield pretraining as a separate, shared run, then the remaining stages. The final weights are unchanged."""
    config, teacher_method = run_spec.config, find_method(run_spec.config.method.name).teacher_method
    if not (teacher_method and config.pretrain.steps and config.train.steps):
        yield run_spec
        return
    main_method = find_method(config.method.name)
    defaults, teacher_defaults = DEFAULTS | get_method_defaults(main_method), get_method_defaults(teacher_method)
    optional = {f"method.{key}" for key, field in main_method.Settings.model_fields.items() if not field.is_required()}
    ignored_keys = [
        key for key in defaults if key.startswith(TEACHER_IGNORED_PREFIXES) or key in optional - teacher_defaults.keys()
    ]
    teacher_config = override_config(config, {key: defaults[key] for key in ignored_keys})
    name = next((name for name, method in METHODS.items() if method is teacher_method), teacher_method.__name__)
    directory = _get_shared_run_directory(name, teacher_config, case, defaults, output_directory)
    yield RunSpec(run_spec.case, run_spec.row, f"{name} teacher", run_spec.replicate, directory, teacher_config, {})
    student_config = override_config(config, {"pretrain.steps": 0, "model.teacher_init": str(directory)})
    yield replace(run_spec, config=student_config)
