"""The writer of the tars, their DALI indexes and the metadata arrays."""

import hashlib
import json
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from webdataset import TarWriter

from faceshards.faces.framing import measure_crop
from faceshards.filesystem.outputs import OutputDirectory
from faceshards.grouping.plan import SplitPlan
from faceshards.grouping.splits import DROPPED
from faceshards.options import ShardOptions
from faceshards.source import Source
from faceshards.store.extraction_results import ExtractionResults
from faceshards.store.manifest import SAMPLE_DTYPE, SPLITS, CropSpec, ShardInfo, format_sample_key

ARRAY_NAMES = ("samples", "videos", "names", "identities")


def list_output_filenames(results: ExtractionResults, plan: SplitPlan, options: ShardOptions) -> list[str]:
    """Return the names of the files that `write_samples` will write."""
    stems = [stem for stem, _, _ in _partition_into_tars(plan.split[results.source_indices], options)]
    shard_filenames = [f"{stem}.{extension}" for stem in stems for extension in ("tar", "idx")]
    return shard_filenames + [f"{name}.npy" for name in ARRAY_NAMES]


def _partition_into_tars(splits: np.ndarray, options: ShardOptions) -> Iterator[tuple[str, str, slice]]:
    """Yield each tar's filename stem, its split, and its slice of the samples in storage order."""
    start = 0
    for split_index, split in enumerate(SPLITS):
        sample_count = int(np.count_nonzero(splits == split_index))
        tar_count = max(1, round(sample_count / options.samples_per_tar))
        for tar_index in range(tar_count if sample_count else 0):
            stop = start + sample_count // tar_count + (tar_index < sample_count % tar_count)
            yield f"{split}-{tar_index:05d}", split, slice(start, stop)
            start = stop


def write_samples(
    directory: OutputDirectory,
    sources: Sequence[Source],
    results: ExtractionResults,
    plan: SplitPlan,
    options: ShardOptions,
    report_progress: Callable[[int, int], None],
) -> tuple[list[ShardInfo], str, CropSpec]:
    """Write the tars and arrays. Return the tar list, the content fingerprint and the measured crop specification."""
    selected_indices = np.flatnonzero(plan.split != DROPPED)
    names = [sources[index].name for index in selected_indices.tolist()]
    order = np.random.default_rng(options.seed).permutation(
        np.flatnonzero(plan.split[results.source_indices] != DROPPED)
    )
    order = order[np.argsort(plan.split[results.source_indices[order]], kind="stable")]
    samples = _build_sample_array(order, selected_indices, results, plan)

    digest = hashlib.sha256(json.dumps(plan.domains).encode())
    tars: list[ShardInfo] = []
    for stem, split, span in _partition_into_tars(samples["split"], options):
        samples["tar"][span] = len(tars)
        jpegs = _read_jpegs(results, order[span], digest.update)
        size = _write_tar(directory, stem, samples[span], jpegs, names, plan.domains)
        tars.append(ShardInfo(name=f"{stem}.tar", split=split, samples=span.stop - span.start, bytes=size))
        report_progress(span.stop, len(samples))

    videos = results.videos[selected_indices]
    lengths = np.array([len(name.encode()) for name in names])
    videos["name_end"] = lengths.cumsum()
    videos["name_start"] = videos["name_end"] - lengths
    arrays = samples, videos, np.frombuffer("".join(names).encode(), np.uint8), plan.identities
    for name, values in zip(ARRAY_NAMES, arrays, strict=True):
        digest.update(values.view(np.uint8).data)
        with directory.stage_file(f"{name}.npy") as temporary_path:
            np.save(temporary_path, values, allow_pickle=False)
    return (
        tars,
        digest.hexdigest()[:32],
        measure_crop(CropSpec(size=options.size, margin=options.margin), samples, videos),
    )


def _build_sample_array(
    order: np.ndarray, selected_indices: np.ndarray, results: ExtractionResults, plan: SplitPlan
) -> np.ndarray:
    samples, source_indices = np.zeros(len(order), SAMPLE_DTYPE), results.source_indices[order]
    samples["video"] = np.searchsorted(selected_indices, source_indices)
    for name in ("size", "frame", "landmarks"):
        samples[name] = results.faces[name][order]
    for name in ("label", "split", "domain", "group"):
        samples[name] = getattr(plan, name)[source_indices]
    return samples


def _read_jpegs(
    results: ExtractionResults, face_indices: np.ndarray, update_digest: Callable[[bytes], None]
) -> Iterator[bytes]:
    for face_index in face_indices:
        jpeg = results.read_jpeg(face_index)
        update_digest(jpeg)
        yield jpeg


def _write_tar(
    directory: OutputDirectory,
    stem: str,
    samples: np.ndarray,
    jpegs: Iterator[bytes],
    names: list[str],
    domains: list[str],
) -> int:
    """Write one tar and its index, set the offsets and checksums in `samples`, and return the tar's size in bytes."""
    index_lines = [f"v1.2 {len(samples)}"]
    with directory.stage_file(f"{stem}.tar") as temporary_path, temporary_path.open("wb") as file:
        with TarWriter(file, user="", group="", mode=0o644, mtime=0, encoder=False) as writer:
            for sample, jpeg in zip(samples, jpegs, strict=True):
                key = format_sample_key(sample["video"], sample["frame"])
                sample["offset"] = _get_next_data_offset(writer)
                sample["crc32"] = zlib.crc32(jpeg)
                members = {
                    "jpg": jpeg,
                    "cls": b"%d" % sample["label"],
                    "json": _encode_sample_json(sample, names, domains),
                }
                index_lines.append(" ".join(_write_member(writer, key, *member) for member in members.items()))
        size = file.tell()
    directory.write_text(f"{stem}.idx", "\n".join([*index_lines, ""]))
    return size


def _get_next_data_offset(writer: TarWriter) -> int:
    """Return the offset of the next member's data, which follows a USTAR header of one block."""
    return writer.tarstream.offset + tarfile.BLOCKSIZE


def _write_member(writer: TarWriter, key: str, extension: str, data: bytes) -> str:
    """Append one member of the sample `key`, and return its entry in the DALI index."""
    offset = _get_next_data_offset(writer)
    writer.write({"__key__": key, extension: data})
    return f"{extension} {offset} {len(data)} {key}.{extension}"


def _encode_sample_json(sample: np.void, names: list[str], domains: list[str]) -> bytes:
    landmarks = sample["landmarks"].astype(float).round(2)
    fields = {
        "label": int(sample["label"]),
        "split": SPLITS[sample["split"]],
        "domain": domains[sample["domain"]],
        "video": names[sample["video"]],
        "group": int(sample["group"]),
        "frame": int(sample["frame"]),
        "landmarks": None if np.isnan(landmarks).any() else landmarks.tolist(),
    }
    return json.dumps(fields).encode()
