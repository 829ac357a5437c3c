"""Checks before the first run, for errors that would otherwise stop an experiment after hours."""

from collections.abc import Mapping, Sequence

import numpy as np

from faceshards.shardset import ShardSet
from faceshards.store.manifest import FAKE, LABEL_NAMES, REAL
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.framing import MAX_SHIFT_FRACTION, compute_window
from supcon_mpl.data.selection.subsets import check_domains, is_in_domains, is_in_split
from supcon_mpl.data.selection.training_data import compute_training_crop, select_data
from supcon_mpl.experiments.protocol import DatasetSpec, EvaluationSpec, ExperimentProtocol
from supcon_mpl.experiments.run_specs import RunSpec
from supcon_mpl.models.heads import find_head
from supcon_mpl.models.patches import check_patch_divisibility
from supcon_mpl.training.networks import create_model_spec
from supcon_mpl.training.plan import convert_to_global_batches, plan_stages
from supcon_mpl.training.validation import can_validate


def find_missing_roles(protocol: ExperimentProtocol) -> list[str]:
    """Return the roles that training needs and that have no shards."""
    datasets = (dataset for case in protocol.cases.values() for dataset in (case.labeled, case.unlabeled) if dataset)
    return list(dict.fromkeys(role for dataset in datasets for role in dataset.shards if not protocol.shards[role]))


def open_checked_sets(protocol: ExperimentProtocol, run_specs: Sequence[RunSpec], ranks: int) -> dict[str, ShardSet]:
    """Check the runs and their data, and return the opened shard sets by location."""
    if missing := find_missing_roles(protocol):
        raise UserError(f"{protocol.name} needs shards; add {' '.join(f'shards.{role}=SHARDS' for role in missing)}")
    sets = {location: ShardSet(location) for location in protocol.get_locations(protocol.shards)}
    for run_spec in run_specs:
        plan_stages(convert_to_global_batches(run_spec.config, ranks), ranks)
        find_head(run_spec.config.model.classifier)
    for model in {
        repr(run_spec.config.model): run_spec.config.model for run_spec in run_specs if not run_spec.directory.exists()
    }.values():
        if not model.init and not model.teacher_init:
            check_patch_divisibility(create_model_spec(model))
    for name, case in protocol.cases.items():
        tests = {key: test for run_spec in run_specs if run_spec.case == name for key, test in run_spec.tests.items()}
        if not tests:
            raise UserError(
                f"the case {name} has no test with shards; set shards.ROLE for more of {', '.join(protocol.shards)}"
            )
        for dataset in (case.labeled, case.unlabeled or case.labeled, *tests.values()):
            _check_domains(protocol, dataset, sets)
        for key, test in tests.items():
            _check_classes(protocol, key, test, sets)
    _check_framing(protocol, run_specs, sets)
    for run_spec in {(run_spec.case, run_spec.method): run_spec for run_spec in run_specs if run_spec.variant}.values():
        if not can_validate(select_data(run_spec.config.data, needs_unlabeled=False).validation):
            raise UserError(
                f"a sweep needs validation faces of both classes to select a run, but the case {run_spec.case} "
                "lacks them; add validation data"
            )
    return sets


def _check_framing(protocol: ExperimentProtocol, run_specs: Sequence[RunSpec], sets: Mapping[str, ShardSet]) -> None:
    for run_spec in run_specs:
        crop = compute_training_crop(run_spec.config.data)
        roles = (role for test in run_spec.tests.values() for role in (*test.shards, *test.reals))
        for location in protocol.get_locations(roles):
            compute_window(sets[location], crop, MAX_SHIFT_FRACTION)


def _check_domains(protocol: ExperimentProtocol, dataset: DatasetSpec, sets: Mapping[str, ShardSet]) -> None:
    role_sets = [sets[location] for location in protocol.get_locations(dataset.shards)]
    for alias in dataset.domains:
        remedy = (
            f"map it to one of them with domains.{alias}=NAME"
            if alias in protocol.domains
            else "correct the protocol's domains"
        )
        check_domains(role_sets, protocol.domains.get(alias, [alias]), remedy)


def _check_classes(protocol: ExperimentProtocol, name: str, test: EvaluationSpec, sets: Mapping[str, ShardSet]) -> None:
    splits = ("train", "test") if protocol.folds and protocol.split == "test" else (protocol.split,)
    for label, roles in ((FAKE, test.shards), (REAL, [*test.shards, *test.reals])):
        labels_by_set = (
            shards.samples["label"][
                is_in_split(shards, *splits) & is_in_domains(shards, protocol.get_domain_names(test))
            ]
            for shards in map(sets.__getitem__, protocol.get_locations(roles))
        )
        if not any(np.any(labels == label) for labels in labels_by_set):
            raise UserError(
                f"the test {name} has no {LABEL_NAMES[label]} faces in the {protocol.split} split of "
                f"{' or '.join(f'shards.{role}' for role in roles)}; pass a set that has some, or omit that role"
            )
