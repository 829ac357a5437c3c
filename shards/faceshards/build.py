"""The pipeline that builds a shard set: scan the inputs, extract faces, plan the splits, write the tars."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from faceshards.errors import UserError
from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors
from faceshards.grouping.plan import plan_splits
from faceshards.hashing import hash_text
from faceshards.layouts import SourceListing, scan_source
from faceshards.options import DEFAULT_SHARD_OPTIONS, ShardOptions
from faceshards.shardset import ShardSet
from faceshards.source import Source
from faceshards.store.destination import (
    check_destination,
    check_not_finished,
    get_shard_directory,
    has_finished_build,
    remove_previous_set,
)
from faceshards.store.extraction_log import FACE_DTYPE, ExtractionLog, read_entries
from faceshards.store.extraction_results import load_extraction_results
from faceshards.store.manifest import MANIFEST_FILENAME, SKIPPED_FILENAME, WORK_DIRECTORY, Manifest, SkippedInput
from faceshards.store.writer import list_output_filenames, write_samples

__all__ = ["PartsPending", "ProgressCallback", "ShardOptions", "build", "identify_build"]

ProgressCallback = Callable[[str, int, int], None]  # (stage name, completed count, total count)


class PartsPending(Exception):
    """This part has been extracted, and another part writes the shard set."""


def build(
    source: Path, out: Path, options: ShardOptions = DEFAULT_SHARD_OPTIONS, progress: ProgressCallback | None = None
) -> ShardSet:
    source, out = _normalize_path(source), Path(out).expanduser().absolute()
    progress = progress or (lambda stage, completed, total: None)
    directory, is_part = get_shard_directory(out), options.part[1] > 1
    with translate_write_errors(out):
        check_destination(source, directory, may_be_finished=options.overwrite or is_part)
    listing = scan_source(source, options)
    source_fingerprints = _compute_source_fingerprints(listing.sources, options)
    build_hash = _compute_build_hash(listing.sources, source_fingerprints, options)
    with translate_write_errors(out):
        with directory.ensure_marker().create_lock():  # other parts block here while one part writes the set
            if is_part and has_finished_build(directory, build_hash):
                raise PartsPending("the shard set has been written from the same inputs and options")
            if not options.overwrite:
                check_not_finished(directory)
            is_extracted = _get_extracted_mask(directory, source_fingerprints)
        _extract_part(
            listing.sources, source_fingerprints, is_extracted, directory, options, partial(progress, "Finding faces")
        )
        with directory.create_lock():
            if pending_count := int((~_get_extracted_mask(directory, source_fingerprints)).sum()):
                if has_finished_build(directory, build_hash):
                    raise PartsPending("another part has written the shard set")
                raise PartsPending(
                    f"{pending_count:,} inputs remain in other parts, and the last part to finish writes the set"
                )
            _write_shard_set(
                listing, source_fingerprints, build_hash, directory, options, partial(progress, "Writing shards")
            )
            directory.remove_files(WORK_DIRECTORY)
    return ShardSet(out)


def identify_build(source: Path, options: ShardOptions) -> str:
    """Return the `Manifest.job` of the set that `build` would write from the files now in `source`."""
    sources = scan_source(_normalize_path(source), options).sources
    return _compute_build_hash(sources, _compute_source_fingerprints(sources, options), options)


def _normalize_path(path: Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _compute_source_fingerprints(sources: Sequence[Source], options: ShardOptions) -> np.ndarray:
    return np.fromiter((_compute_source_fingerprint(source, options) for source in sources), np.uint64)


def _compute_source_fingerprint(source: Source, options: ShardOptions) -> int:
    fields: list[object] = [FACE_DTYPE.descr, source.name, options.size, options.margin, options.frames]
    fields += [options.cropped or source.cropped, len(source.images)]
    for path in source.files:
        with suppress(OSError):  # extraction reports the error
            file_stat = Path(path).stat()
            fields += [file_stat.st_size, file_stat.st_mtime_ns]
    return hash_text(repr(fields))


def _compute_build_hash(sources: Sequence[Source], source_fingerprints: np.ndarray, options: ShardOptions) -> str:
    """Hash the inputs and options that determine the shard set. Every part computes the same value."""
    shared_options = replace(options, part=(1, 1), node_part=(1, 1), workers=None, overwrite=False)
    digest = hashlib.sha256(repr(shared_options).encode() + source_fingerprints.tobytes())
    for source in sources:
        digest.update(ascii((source.label, source.domain, source.ids, source.links, source.splits)).encode())
    return digest.hexdigest()[:32]


def _get_extracted_mask(directory: OutputDirectory, source_fingerprints: np.ndarray) -> np.ndarray:
    return np.isin(source_fingerprints, np.fromiter((entry.stamp for _, entry in read_entries(directory)), np.uint64))


def _extract_part(
    sources: Sequence[Source],
    source_fingerprints: np.ndarray,
    is_extracted: np.ndarray,
    directory: OutputDirectory,
    options: ShardOptions,
    report_progress: Callable[[int, int], None],
) -> None:
    part_number, part_count = options.part
    local_indices = np.arange(part_number - 1, len(sources), part_count)
    pending_indices = local_indices[~is_extracted[local_indices]]
    report_progress(len(local_indices) - len(pending_indices), len(local_indices))
    if not len(pending_indices):
        return
    from faceshards.workers import extract_sources  # deferred: importing torch takes seconds

    with ExtractionLog(directory) as log:
        results = extract_sources(
            ((sources[index], int(source_fingerprints[index])) for index in pending_indices), options
        )
        for count, (entry, faces) in enumerate(results, len(local_indices) - len(pending_indices) + 1):
            log.append_entry(entry, faces)
            report_progress(count, len(local_indices))


def _write_shard_set(
    listing: SourceListing,
    source_fingerprints: np.ndarray,
    build_hash: str,
    directory: OutputDirectory,
    options: ShardOptions,
    report_progress: Callable[[int, int], None],
) -> None:
    results = load_extraction_results(directory, listing.sources, source_fingerprints)
    if not len(results.faces):
        directory.remove_files(WORK_DIRECTORY)
        raise _create_no_faces_error(results.skipped)
    plan = plan_splits(listing.sources, results, options)

    # A previous set is intact up to here. The manifest is removed first and written last.
    remove_previous_set(directory, [SKIPPED_FILENAME, *list_output_filenames(results, plan, options)])
    tars, fingerprint, crop = write_samples(directory, listing.sources, results, plan, options, report_progress)
    skipped = sorted(listing.skipped + results.skipped + plan.skipped, key=lambda skip: skip.path)
    directory.write_bytes(SKIPPED_FILENAME, TypeAdapter(list[SkippedInput]).dump_json(skipped, indent=1))
    manifest = Manifest(
        **crop.model_dump(),
        job=build_hash,
        frames=options.frames,
        seed=options.seed,
        as_published=options.as_published,
        cropped=options.cropped or all(source.cropped for source in listing.sources),
        layouts=listing.layouts,
        synthetic=listing.synthetic,
        fingerprint=fingerprint,
        domains=plan.domains,
        tars=tars,
        notes=listing.notes + results.notes + plan.notes,
        findings=plan.findings,
    )
    directory.write_text(MANIFEST_FILENAME, manifest.model_dump_json(indent=1))


def _create_no_faces_error(skipped: list[SkippedInput]) -> UserError:
    reason, count = Counter(skip.reason for skip in skipped).most_common(1)[0]
    example = min(skip.path for skip in skipped if skip.reason == reason)
    remedy = "if the inputs are already face crops, add --cropped" if "face" in reason else "check the files"
    return UserError(
        f"no face was extracted from any input ({count:,} of {len(skipped):,}: {reason}, such as {example}); {remedy}"
    )
