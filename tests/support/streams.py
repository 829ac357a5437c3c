"""Batch iterators on the CPU, independent of any training method."""

from types import SimpleNamespace

import numpy as np
import torch

from supcon_mpl.config.schema import DataConfig
from supcon_mpl.data.batch import Views
from supcon_mpl.data.loading.batch_iterator import BatchIterator
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.loading.opencv_reader import OpenCvReader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.transforms.augment import compute_decoded_size

CPU = torch.device("cpu")
NO_GRAPHS = SimpleNamespace(on_gpu=False, capture_graph=lambda function: function)
ALL_VIEWS, DEFAULT_DATA = Views(plain=True, augmented=2), DataConfig()


def get_all_samples(shards):
    return Samples.from_sets([(shards, np.arange(len(shards.samples)))])


def create_batch_iterator(
    samples,
    batch_size,
    rank_slice=None,
    labeled=True,
    views=ALL_VIEWS,
    data=DEFAULT_DATA,
    image_size=32,
    cache_gb=0,
    seed=0,
    reader=None,
):
    loader, reader = (
        FaceLoader(image_size, CPU, 1, cache_gb),
        reader or OpenCvReader(compute_decoded_size(image_size), 1),
    )
    return BatchIterator(
        samples, labeled, batch_size, rank_slice or slice(0, batch_size), views, data, loader, reader, [seed], NO_GRAPHS
    )
