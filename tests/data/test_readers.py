import io
import os
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.loading.jpegs import JpegSource
from supcon_mpl.data.loading.loader import PREFETCH_BATCHES, FaceLoader, read_faces
from supcon_mpl.data.loading.opencv_reader import OpenCvReader, decode_jpegs
from supcon_mpl.data.loading.readers import choose_reader, validate_or_fall_back
from supcon_mpl.data.loading.threads import create_background_executor
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.distributed.hardware import load_profile
from support.streams import create_batch_iterator, get_all_samples


@pytest.fixture(params=["dali", "opencv"])
def reader(request, distributed, toy_shards):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return choose_reader(DataConfig(reader=request.param), 32, distributed, get_all_samples(toy_shards))


def load_faces(reader, samples, distributed):
    (faces,) = FaceLoader(32, distributed.device, 1).iter_batches(reader, samples, [np.arange(len(samples))])
    return faces.cpu()


@pytest.mark.parametrize("window", [(0, 0, 1, 1), (0.125, 0.25, 0.75, 0.875)])
def test_a_reader_returns_the_requested_faces_and_matches_pillow(reader, toy_shards, real_shards, distributed, window):
    samples = Samples.from_sets([(shards, np.arange(len(shards.samples))) for shards in (toy_shards, real_shards)])
    samples = replace(samples, windows=np.array([window, (0, 0, 1, 1)]))
    samples = samples[np.random.default_rng(0).integers(len(samples), size=300)]
    faces = load_faces(reader, samples, distributed)
    assert faces.dtype == torch.uint8
    for set_index, row, face in zip(samples.set_indices, samples.rows, faces, strict=True):
        stored = Image.open(io.BytesIO(samples.sets[set_index].read_jpeg(row)))
        expected = stored.crop(tuple(samples.windows[set_index] * stored.width)).resize(
            (40, 40), Image.Resampling.BILINEAR
        )
        assert np.abs(face.permute(1, 2, 0).numpy() - np.asarray(expected, float)).mean() < 1


def test_landmarks_follow_the_window(toy_shards):
    full = get_all_samples(toy_shards)
    lower_right = replace(full, windows=np.array([[0.5, 0.5, 1, 1]]))
    np.testing.assert_allclose(lower_right.get_landmarks(), 2 * full.get_landmarks() - 1, atol=1e-6)


def test_shards_are_scored_on_exactly_the_pixels_that_predict_sees(toy_shards):
    jpegs = [toy_shards.read_jpeg(row) for row in range(len(toy_shards.samples))]
    assert torch.equal(read_faces(get_all_samples(toy_shards), 32), decode_jpegs(jpegs, 40))


@pytest.mark.parametrize("relative_offset", [0, 0.9])
def test_a_damaged_shard_is_named_whether_or_not_it_still_decodes(
    reader, toy_shards, distributed, tmp_path, relative_offset
):
    shards = ShardSet(shutil.copytree(toy_shards.location, tmp_path / "copy"))
    sample = shards.samples[70]
    with Path(shards.get_tar_location(sample["tar"])).open("r+b") as tar:
        tar.seek(sample["offset"] + int(relative_offset * sample["size"]))
        tar.write(bytes(8))
    with pytest.raises(UserError, match=f"{re.escape(shards.get_tar_location(sample['tar']))} is damaged"):
        load_faces(reader, get_all_samples(shards), distributed)


def test_an_iterator_uses_one_pipeline_and_reads_each_jpeg_once_per_epoch(toy_shards, distributed, monkeypatch):
    dali = pytest.importorskip("nvidia.dali")
    reader = choose_reader(DataConfig(reader="dali", decoder="cpu"), 32, distributed, get_all_samples(toy_shards))
    pipelines, reads, run, pread = set(), Counter(), dali.Pipeline.run, os.pread
    monkeypatch.setattr(
        dali.Pipeline, "run", lambda pipeline, **inputs: pipelines.add(pipeline) or run(pipeline, **inputs)
    )
    monkeypatch.setattr(os, "pread", lambda *arguments: reads.update([arguments[1:]]) or pread(*arguments))
    samples = get_all_samples(toy_shards)[:100]
    iterator = create_batch_iterator(samples, 10, labeled=False, reader=reader)
    list(islice(iterator.iter_batches(0), 30 - PREFETCH_BATCHES))
    iterator._loader.wait_until_idle()
    assert len(pipelines) == 1
    assert list(reads.values()) == [3] * 100
    assert sum(size for size, _ in reads) == samples.get_column("size").sum()


def test_no_python_runs_for_each_sample(reader, toy_shards):
    jpegs, decode_chunk = JpegSource(toy_shards), reader.create_decoder()

    def count_trace_events(sample_count):
        events = []

        def record_event(frame, event, _):
            events.append(event)
            return record_event

        sys.settrace(record_event)
        try:
            decode_chunk(jpegs.read_rows(np.arange(sample_count)), (0, 0, 1, 1))
        finally:
            sys.settrace(None)
        return len(events)

    count_trace_events(64)
    assert count_trace_events(64) < count_trace_events(4) + 60


def test_the_reader_falls_back_to_opencv_without_dali(toy_shards, distributed, monkeypatch):
    monkeypatch.delitem(sys.modules, "supcon_mpl.data.loading.dali_reader", raising=False)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert isinstance(choose_reader(DataConfig(), 32, distributed, get_all_samples(toy_shards)), OpenCvReader)
    with pytest.raises(UserError, match="DALI is not installed"):
        choose_reader(DataConfig(reader="dali"), 32, distributed, get_all_samples(toy_shards))


def test_a_decoder_that_gives_other_pixels_on_any_rank_is_used_by_none(reader, toy_shards, distributed, capsys):
    class ChannelSwappingReader(OpenCvReader):
        def __call__(self, jpegs, window):
            return super().__call__(jpegs, window).flip(1)

    reference, check_jpegs = OpenCvReader(40, 1), JpegSource(toy_shards).read_rows(np.arange(32))
    assert validate_or_fall_back(reader, reference, check_jpegs, distributed) is reader
    assert (
        validate_or_fall_back(reader, reference, check_jpegs, SimpleNamespace(any_rank=lambda flag: True)) is reference
    )
    assert validate_or_fall_back(ChannelSwappingReader(40, 1), reference, check_jpegs, distributed) is reference
    assert "failed its check" in capsys.readouterr().err


@pytest.mark.parametrize("profile", ["v100", "rtx3090", "gpu"])
def test_gpu_hardware_profiles_select_gpu_decoding(profile):
    assert load_profile(profile, "").decoder == "gpu"


def take_batches(samples, rank_slice=None, step_count=30, start=0, **options):
    return list(islice(create_batch_iterator(samples, 10, rank_slice, **options).iter_batches(start), step_count))


def test_labeled_batches_are_balanced_and_labels_match_their_faces(toy_shards):
    samples = get_all_samples(toy_shards)
    reference_views = torch.nn.functional.interpolate(read_faces(samples, 32).float(), 32, mode="bilinear").flatten(1)
    assert samples.get_column("label").mean() > 0.75
    for batch in take_batches(samples):
        rows = torch.cdist(batch.plain.flatten(1), reference_views, p=1).argmin(1)
        assert batch.labels.tolist() == samples.get_column("label")[rows].tolist() == [0, 1] * 5
    assert (take_batches(samples, labeled=False, step_count=1)[0].labels == -1).all()


@pytest.mark.parametrize("labeled", [True, False])
@pytest.mark.parametrize("cache_gb", [0, 1])
def test_batches_do_not_depend_on_the_world_size_the_cache_or_the_start_step(toy_shards, cache_gb, labeled):
    samples = get_all_samples(toy_shards)[:90]
    rank_slices = slice(0, 5), slice(5, 10)
    halves = [
        take_batches(samples, rank_slice, 25, start=5, cache_gb=cache_gb, labeled=labeled) for rank_slice in rank_slices
    ]
    for global_batch, *rank_batches in zip(take_batches(samples, labeled=labeled)[5:], *halves, strict=True):
        for field in ("plain", "views", "labels", "chance", "landmarks"):
            assert torch.equal(
                getattr(global_batch, field), torch.cat([getattr(rank_batch, field) for rank_batch in rank_batches])
            )


def test_the_loaders_threads_start_no_openmp_teams_and_do_not_affect_other_threads():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert create_background_executor(1).submit(torch.get_num_threads).result() == 1
        assert torch.get_num_threads() == ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(original_thread_count)
