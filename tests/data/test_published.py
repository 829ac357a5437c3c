import shutil

from faceshards.build import ShardOptions, build
from supcon_mpl.evaluation.splits import UnseenSplit
from supcon_mpl.models.store import load_model
from supcon_mpl.training.trainer import train


def test_a_published_leak_is_tolerated_but_a_leak_from_the_parent_model_is_not(toy_videos, toy_config, tmp_path):
    def build_shards(name, splits, **options):
        for split, people in splits.items():
            for person in people:
                for label, file in (("real", f"real/{person:04d}.mp4"), ("fake", f"fake/blur/{person:04d}_blur.mp4")):
                    (tmp_path / name / split / label).mkdir(parents=True, exist_ok=True)
                    shutil.copy(toy_videos / file, tmp_path / name / split / label)
        return build(tmp_path / name, tmp_path / f"{name}-shards", ShardOptions(size=48, frames=1, **options))

    def get_scored_people(name, shards, *settings):
        overrides = "pretrain.steps=0", "train.steps=1", "finetune.steps=0", f"data.labeled={shards.location}"
        train(toy_config(*overrides, *settings, recipe="supervised"), tmp_path / name)
        rows = UnseenSplit.from_model(load_model(tmp_path / name), published, "test").rows
        return {
            int(name.rpartition("/")[2][:4]) for name in published.get_video_names(published.samples["video"][rows])
        }

    published = build_shards("published", {"train": [0, 1, 2], "val": [3], "test": [1, 2, 4, 5]}, as_published=True)
    assert get_scored_people("parent", build_shards("earlier", {"train": [2, 4]}, split="train")) == {1, 5}
    assert get_scored_people("child", published, f"model.init={tmp_path / 'parent'}") == {1, 5}
    assert get_scored_people("alone", published) == {1, 2, 4, 5}
    assert get_scored_people("continued", published, f"model.init={tmp_path / 'alone'}") == {1, 2, 4, 5}
