"""Assignment of a group and a split to each input, from its IDs, name and image content."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from faceshards.grouping.group_keys import find_groups
from faceshards.grouping.identities import list_identities
from faceshards.grouping.splits import DROPPED, assign_splits, encode_split_mask
from faceshards.options import ShardOptions
from faceshards.source import Source
from faceshards.store.extraction_results import ExtractionResults
from faceshards.store.manifest import REAL, SPLITS, AuditFinding, SkippedInput

MAX_EXAMPLE_PAIRS = 3


@dataclass
class SplitPlan:
    """The group and split assignment. Every array except `identities` has one element per source."""

    domains: list[str]
    domain: np.ndarray
    label: np.ndarray
    group: np.ndarray
    split: np.ndarray  # DROPPED for a source without samples
    identities: np.ndarray
    skipped: list[SkippedInput] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[AuditFinding] = field(default_factory=list)


def plan_splits(sources: Sequence[Source], extraction: ExtractionResults, options: ShardOptions) -> SplitPlan:
    usable = extraction.face_counts > 0
    label = np.array([source.label for source in sources], np.int8)
    used_domains = {source.domain for source, used in zip(sources, usable, strict=True) if used}
    domains = sorted(used_domains, key=lambda name: (name != "real", name))
    domain_indices = {name: index for index, name in enumerate(domains)}
    domain = np.array([domain_indices.get(source.domain, -1) for source in sources])
    split_masks = np.array(
        [encode_split_mask([options.split] if options.split else source.splits) for source in sources]
    )
    grouping = find_groups(sources, extraction, domain, options.image_folders)
    group, ids = grouping.group, grouping.ids

    # With --as-published, group members that are restricted to different splits are assigned independently.
    split_unit = group
    if options.as_published:
        split_constraints = np.where(split_masks == encode_split_mask(SPLITS), 0, split_masks)
        split_unit = np.unique(group * 8 + split_constraints, return_inverse=True)[1]
    anchors = _compute_anchors(split_unit, ids, extraction.content_hashes, label)
    split = np.full(len(sources), DROPPED)
    split[usable] = assign_splits(
        split_unit[usable], split_masks[usable], label[usable], domain[usable], anchors, options.seed
    )

    plan = SplitPlan(
        domains, domain, label, group, split, list_identities(group, ids, extraction), notes=grouping.notes
    )
    _report_drops(plan, sources, np.flatnonzero(usable & (split == DROPPED)))
    _report_duplicates(plan, sources, grouping.duplicate_pairs)
    _report_empty_splits(plan, int(np.bitwise_or.reduce(split_masks[usable])))
    return plan


def _compute_anchors(group: np.ndarray, ids: np.ndarray, content_hashes: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return the hash of each group that is most stable across shard sets: an ID, otherwise a real's content."""
    anchors = np.zeros(group.max() + 1, np.uint64)
    for group_keys in (content_hashes, content_hashes[label[content_hashes["owner"]] == REAL], ids):
        groups = group[group_keys["owner"]]
        anchors[groups] = np.iinfo(np.uint64).max
        np.minimum.at(anchors, groups, group_keys["key"])
    return anchors


def _report_drops(plan: SplitPlan, sources: Sequence[Source], dropped: np.ndarray) -> None:
    if not len(dropped):
        return
    retained = np.flatnonzero(np.isin(plan.group, plan.group[dropped]) & (plan.split != DROPPED))
    retained_by_group = dict(zip(plan.group[retained].tolist(), retained.tolist(), strict=True))
    for index in dropped:
        retained_index = retained_by_group[plan.group[index]]
        reason = f"would leak: same group as {sources[retained_index].name} in {SPLITS[plan.split[retained_index]]}"
        plan.skipped.append(SkippedInput(path=sources[index].name, reason=reason, label=sources[index].label))
    first = plan.skipped[0]
    detail = (
        f"the specified splits leak; {len(dropped):,} of {len(sources):,} inputs were dropped to prevent it "
        f"(--as-published keeps them); {first.path} {first.reason}"
    )
    plan.findings.append(AuditFinding(kind="leak", detail=detail))


def _report_duplicates(plan: SplitPlan, sources: Sequence[Source], duplicate_pairs: np.ndarray) -> None:
    def describe_pairs(pairs: np.ndarray) -> str:
        examples = "; ".join(f"{sources[a].name} and {sources[b].name}" for a, b in pairs[:MAX_EXAMPLE_PAIRS])
        return f"{len(pairs):,}, such as {examples}"

    crosses_splits = plan.split[duplicate_pairs[:, 0]] != plan.split[duplicate_pairs[:, 1]]
    if crosses_splits.any():
        summary = describe_pairs(duplicate_pairs[crosses_splits])
        detail = f"duplicate or near-duplicate pairs across the specified splits: {summary}"
        plan.findings.append(AuditFinding(kind="leak", detail=detail))
    if not crosses_splits.all():
        summary = describe_pairs(duplicate_pairs[~crosses_splits])
        plan.notes.append(f"Duplicate or near-duplicate pairs, each kept in one split: {summary}.")


def _report_empty_splits(plan: SplitPlan, allowed_split_mask: int) -> None:
    group_sizes = np.unique(plan.group[plan.split != DROPPED], return_counts=True)[1]
    empty_splits = [
        name for index, name in enumerate(SPLITS) if allowed_split_mask >> index & 1 and index not in plan.split
    ]
    if empty_splits:
        plan.notes.append(
            f"No input is in {' or '.join(empty_splits)}: there are too few groups ({len(group_sizes):,})."
        )
    elif len(group_sizes) > 2 and group_sizes.max() > group_sizes.sum() / 2:
        plan.notes.append(
            f"One group contains {group_sizes.max():,} of the {group_sizes.sum():,} inputs, so the splits are uneven."
        )
