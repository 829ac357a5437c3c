"""How 943fc60.tar.xz was made. Run it in an empty directory, with commit 943fc60 on PYTHONPATH and torch 2.14."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import supcon_mpl
from faceshards.synthetic import write_corpus

# A frozen backbone is the same in every model, so the archive holds it once.
PROBE_SETTINGS = {
    "model.backbone": "test_vit", "model.pretrained": False, "model.size": 32, "model.readouts": ["centre-1", "mean-2"],
    "runtime.precision": "fp32", "deterministic": True, "data.labeled": "shards",
}  # fmt: skip
# Without the contrastive loss the projection stays the same too.
ADAPT_SETTINGS = {
    "train.steps": 5, "pool.reveal": 40, "method.contrast_weight": 0,
    "runtime.precision": "fp32", "deterministic": True,
}  # fmt: skip
ARCHIVED = ["shards", "pool", "probe", "adapted", "export", "expected.json"]


def write_outputs():
    for name, seed in (("shards", 0), ("pool", 1)):
        write_corpus(Path(f"{name}-videos"), people=14, frames=1, seed=seed)
        supcon_mpl.shard(f"{name}-videos", name, supcon_mpl.ShardOptions(size=64, workers=1))
    supcon_mpl.train("probe", "probe", PROBE_SETTINGS)
    supcon_mpl.adapt("probe", "pool", "adapted", settings=ADAPT_SETTINGS)
    write_corpus(Path("real-videos"), people=8, frames=1, seed=2)
    supcon_mpl.shard("real-videos", "reals", supcon_mpl.ShardOptions(size=64, workers=1))
    supcon_mpl.export("adapted", "export", false_alarms=0.5, real="reals")

    expected = {"probe_settings": PROBE_SETTINGS, "adapt_settings": ADAPT_SETTINGS, "scores": {}, "decisions": {}}
    for name in ("probe", "adapted", "export"):
        result = supcon_mpl.evaluate(shutil.copytree(name, f"copy-of-{name}"), "shards")
        with Path(result["scores"]).open() as file:
            expected["scores"][name] = {row["key"]: float(row["score"]) for row in csv.DictReader(file)}
        expected["decisions"][name] = result["decision"]
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    write_outputs()
    with tarfile.open("943fc60.tar.xz", "w:xz", preset=9) as archive:
        for name in ARCHIVED:
            archive.add(name, filter=remove_owner)
