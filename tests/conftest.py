import os
import shutil

import pytest
from hypothesis import settings

from faceshards.build import ShardOptions, build
from faceshards.synthetic import write_corpus
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.trainer import train
from support.runs import TOY

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def mlflow_uri(tmp_path_factory):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    return os.environ["MLFLOW_TRACKING_URI"]


@pytest.fixture(scope="session")
def distributed():
    return init_distributed()


@pytest.fixture(scope="session")
def toy_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    write_corpus(directory, people=12, frames=4)
    return directory


@pytest.fixture(scope="session")
def toy_shards(toy_videos, tmp_path_factory):
    options = ShardOptions(size=96, workers=1, samples_per_tar=50)
    return build(toy_videos, tmp_path_factory.mktemp("shards") / "toy", options)


@pytest.fixture(scope="session")
def other_shards(tmp_path_factory):
    """Shards whose identities differ from those of `toy_shards`."""
    directory = tmp_path_factory.mktemp("others")
    write_corpus(directory / "videos", people=8, frames=2, seed=1)
    return build(directory / "videos", directory / "other", ShardOptions(size=96, workers=1))


@pytest.fixture(scope="session")
def toy_settings(toy_shards):
    return [*TOY, f"data.labeled={toy_shards.location}"]


@pytest.fixture(scope="session")
def toy_config(toy_settings):
    return lambda *overrides, recipe="supcon-mpl": load_config(recipe, [*toy_settings, *overrides])


@pytest.fixture(scope="session")
def toy_run(toy_config, tmp_path_factory):
    """An uninterrupted run on one rank. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("runs") / "toy"
    train(toy_config(), output_directory)
    return output_directory


@pytest.fixture(scope="session")
def real_shards(toy_videos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reals")
    shutil.copytree(toy_videos / "real", directory / "videos" / "real")
    return build(directory / "videos", directory / "shards", ShardOptions(size=64, frames=1, workers=1))


@pytest.fixture(scope="session")
def trained_run(toy_config, tmp_path_factory):
    """A run whose scores vary enough between faces to reveal an incorrect crop. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("runs") / "trained"
    steps = "pretrain.steps=0", "train.steps=60", "finetune.steps=0", "checkpoint.every=60"
    train(toy_config(*steps, "optimizer.lr=0.003", "data.operations=identity", recipe="supervised"), output_directory)
    return output_directory
