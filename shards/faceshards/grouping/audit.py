"""The audit of a shard set: its sample counts, and the leaks and shortcuts that would inflate metrics."""

import numpy as np
from pydantic import BaseModel

from faceshards.faces.framing import measure_framing
from faceshards.grouping.shortcuts import MetadataShortcut, check_skip_imbalance, measure_shortcuts
from faceshards.shardset import ShardSet
from faceshards.store.manifest import FAKE, LABEL_NAMES, REAL, SPLITS, AuditFinding, SkippedInput

MAX_FACE_SCALE_RATIO = 1.15


class SampleCountRow(BaseModel):
    split: str
    domain: str
    label: int
    samples: int
    videos: int
    groups: int


class ShardSetAudit(BaseModel):
    location: str
    fingerprint: str
    layouts: list[str]
    size: int
    synthetic: bool
    as_published: bool
    counts: list[SampleCountRow]
    skipped: list[SkippedInput]
    shortcuts: list[MetadataShortcut]
    findings: list[AuditFinding]
    notes: list[str]
    checked: dict[str, str]  # the method used for each kind of finding that could be checked
    unchecked: list[str]


def audit_shard_set(shards: ShardSet) -> ShardSetAudit:
    _, first_indices, sample_counts = np.unique(shards.samples["video"], return_index=True, return_counts=True)
    videos = shards.samples[first_indices]  # one representative sample per video
    counts = _count_samples(videos, sample_counts, shards.manifest.domains)
    shortcuts = measure_shortcuts(shards.videos, videos["label"], videos["group"])
    details = [shortcut.describe() for shortcut in shortcuts if shortcut.flagged]
    details += check_skip_imbalance(videos["label"], shards.skipped) + _check_framing(shards)
    checked, unchecked = _describe_coverage(shards, videos, shortcuts)
    return ShardSetAudit(
        **shards.manifest.model_dump(include={"fingerprint", "layouts", "size", "synthetic", "as_published"}),
        location=shards.location,
        counts=counts,
        skipped=shards.skipped,
        shortcuts=shortcuts,
        findings=[
            *shards.manifest.findings,
            *_find_group_leaks(shards, videos),
            *(AuditFinding(kind="shortcut", detail=detail) for detail in details),
        ],
        notes=shards.manifest.notes + _describe_missing_classes(counts),
        checked=checked,
        unchecked=unchecked,
    )


def _describe_coverage(
    shards: ShardSet, videos: np.ndarray, shortcuts: list[MetadataShortcut]
) -> tuple[dict[str, str], list[str]]:
    checked, unchecked = {}, []
    if len(np.unique(videos["split"])) > 1:
        checked["leak"] = "between the splits, by ids, names, identical files and similar faces"
        unchecked.append("whether a person is in two splits through different videos")
    if not shards.manifest.job:
        unchecked.append(
            "trimmed, mirrored or re-cut copies, and ungrouped frames; this set predates that check, so shard again"
        )
    else:
        with_landmarks = np.unique(shards.samples["video"][np.isfinite(shards.samples["landmarks"][:, 0, 0])])
        if missing_landmark_count := len(videos) - len(with_landmarks):
            unchecked.append(
                f"trimmed, mirrored or re-cut copies of the {missing_landmark_count:,} inputs without landmarks"
            )
    if shortcuts:
        checked["shortcut"] = f"in {', '.join(shortcut.trait for shortcut in shortcuts)} or skipped files"
    else:
        unchecked.append("shortcuts, which need both classes")
    return checked, unchecked


def _check_framing(shards: ShardSet) -> list[str]:
    landmarks, label = shards.samples["landmarks"], shards.samples["label"]
    real, fake = (
        measure_framing(landmarks[label == class_label], shards.manifest.size) for class_label in (REAL, FAKE)
    )
    if not real or not fake or abs(np.log(real.scale / fake.scale)) < np.log(MAX_FACE_SCALE_RATIO):
        return []
    return [
        f"the classes are framed differently (the interocular distance is {real.scale:.0%} of a real crop "
        f"and {fake.scale:.0%} of a fake one)"
    ]


def _count_samples(videos: np.ndarray, sample_counts: np.ndarray, domains: list[str]) -> list[SampleCountRow]:
    combinations, combination_indices = np.unique(
        np.c_[videos["split"], videos["domain"], videos["label"]], axis=0, return_inverse=True
    )
    return [
        SampleCountRow(
            split=SPLITS[split],
            domain=domains[domain],
            label=label,
            samples=sample_counts[combination_indices == index].sum(),
            videos=len(videos[combination_indices == index]),
            groups=len(np.unique(videos["group"][combination_indices == index])),
        )
        for index, (split, domain, label) in enumerate(combinations.tolist())
    ]


def _find_group_leaks(shards: ShardSet, videos: np.ndarray) -> list[AuditFinding]:
    last_split = np.zeros(videos["group"].max() + 1, np.int8)
    np.maximum.at(last_split, videos["group"], videos["split"])
    leaking = videos[videos["split"] < last_split[videos["group"]]]
    if not len(leaking):
        return []
    detail = (
        f"kept as published: {len(leaking):,} train or val inputs share a group with a later split, "
        f"such as {shards.get_video_names(leaking['video'][:1])[0]}"
    )
    return [AuditFinding(kind="leak", detail=detail)]


def _describe_missing_classes(counts: list[SampleCountRow]) -> list[str]:
    labels = {count.label for count in counts} & {REAL, FAKE}
    if len(labels) == 1:
        return [f"Every label is {LABEL_NAMES[labels.pop()]}; to train or score, add a set with the other class."]
    present = {(count.split, count.label) for count in counts}
    used_splits = {split for split, _ in present}
    missing = [
        f"{LABEL_NAMES[label]} in {split}" for split in SPLITS for label in labels if (split, label) not in present
    ]
    return [f"There is no {', no '.join(missing)}."] if missing and len(used_splits) > 1 else []
