"""Shortcuts found by the shard audit, which are reported with every result on the affected data."""

from collections.abc import Iterable

from faceshards.grouping.audit import audit_shard_set
from faceshards.shardset import ShardSet
from supcon_mpl.common.files import slugify_name

SHORTCUT_WARNING = "Something other than the forgery predicts the label in this data, so the metrics may be inflated:"
UNRECORDED_SHORTCUTS_NOTE = (
    "Some of these scores were saved without their data's shortcuts; evaluate again to list them."
)


def get_set_name(shards: ShardSet) -> str:
    return slugify_name(shards.location.rstrip("/").rpartition("/")[2])


def find_shortcuts(shards: ShardSet) -> list[str]:
    return [
        f"{get_set_name(shards)}: {finding.detail}"
        for finding in audit_shard_set(shards).findings
        if finding.kind == "shortcut"
    ]


def describe_shortcuts(test_shortcuts: Iterable[str], training_shortcuts: Iterable[str]) -> list[str]:
    """Return one line per distinct shortcut, prefixed with its set's role: training, test or both."""
    in_tests, in_training = dict.fromkeys(test_shortcuts), dict.fromkeys(training_shortcuts)
    lines = []
    for finding in in_tests | in_training:
        roles = [role for role, findings in (("training", in_training), ("test", in_tests)) if finding in findings]
        lines.append(f"{' and '.join(roles)} set {finding}")
    return lines
