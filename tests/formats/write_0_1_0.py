"""How 0.1.0.tar.xz was made. Run it in an empty folder, with commit faa71b0 on PYTHONPATH."""

import csv
import json
import os
import shutil
import signal
import tarfile
from contextlib import suppress
from pathlib import Path

from supcon_mpl.errors import Stopped
from supcon_mpl.settings import Data
from supcon_mpl.tracking.journal import Journal

import supcon_mpl.evaluation.splits
from faceshards.build import PartsPending, ShardOptions, build
from faceshards.synthetic import write_corpus
from supcon_mpl import api
from supcon_mpl.cli import main

# With only the norms tuned, every copy of the backbone is the same, and the archive holds it once.
SETTINGS = [
    "model.backbone=test_resnet", "model.pretrained=false", "model.size=40", "model.tune=norms", "batch.labeled=8",
    "batch.unlabeled=8", "pretrain.steps=60", "train.steps=4", "finetune.steps=2", "method.threshold=0.5",
    "method.student_from_teacher=true", "optimizer.lr=0.003", "log.every=1", "runtime.precision=fp32",
    "deterministic=true", "data.reader=webdataset",
]  # fmt: skip
PROTOCOL = """
shards: {faces: shards}
seeds: 0
methods: {supervised: {model.init: run}}
cases: {all: {labeled: {shards: faces}}}
tests: {same: {shards: faces}}
"""
KEPT = ["shards", "unfinished-shards", "run", "stopped", "experiment", "protocol.yaml", "expected.json"]


def write_folders():
    write_corpus(Path("videos"), people=12, frames=2)
    build(Path("videos"), Path("shards"), ShardOptions(size=64, workers=1))
    with suppress(PartsPending):
        build(Path("videos"), Path("unfinished-shards"), ShardOptions(size=64, workers=1, part=(1, 20)))
    main(["train", "supcon-mpl", *SETTINGS, "data.labeled=shards", "--out", "run"])
    supcon_mpl.evaluation.splits.Data = lambda: Data(reader="webdataset")
    result = api.evaluate("run", "shards")
    with Path(result["scores"]).open() as file:
        scores = {row["key"]: float(row["score"]) for row in csv.DictReader(file)}
    expected = {"settings": SETTINGS, "frame_auc": result["frame"]["auc"], "scores": scores}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    Path("protocol.yaml").write_text(PROTOCOL)
    main(["experiment", "protocol.yaml", *SETTINGS, "--out", "experiment"])

    add = Journal.add

    def add_and_stop(journal, *record):
        add(journal, *record)
        if record[:2] == ("train", 1):
            os.kill(os.getpid(), signal.SIGTERM)

    Journal.add = add_and_stop
    with suppress(Stopped):
        api.train("supcon-mpl", "stopped", dict(each.split("=") for each in [*SETTINGS, "data.labeled=shards"]))
    for older in ("run/checkpoints/2-train-000000004", "stopped/checkpoints/1-pretrain-000000060"):
        shutil.rmtree(older)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    write_folders()
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/home/user/project"))
    with tarfile.open("0.1.0.tar.xz", "w:xz", preset=9) as archive:
        for name in KEPT:
            archive.add(name, filter=anonymous)
