"""Shard sets as the datasets of an MLflow run."""

import json
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

from faceshards.shardset import ShardSet
from supcon_mpl.common.files import slugify_name
from supcon_mpl.tracking.store import strip_credentials

CONTEXTS = {"labeled": "training", "pool": "training"}
"""MLflow's dataset context for each role of a shard set. An evaluated split has the context "evaluation"."""
SOURCE_TYPES = {"http": ("http", "url"), "https": ("http", "url"), "s3": ("s3", "uri"), "gs": ("gs", "uri")}
"""By URL scheme: MLflow's type of dataset source, and the key of its location."""


class DatasetUsage(BaseModel):
    name: str
    part: str
    fingerprint: str
    location: str
    faces: int
    """Sample count of the entire shard set, because MLflow shares a dataset's profile among the runs that use it."""

    @classmethod
    def from_shards(cls, shards: ShardSet, part: str) -> "DatasetUsage":
        location = strip_credentials(shards.location) if shards.remote else shards.location
        name = slugify_name(location.rstrip("/").rpartition("/")[2])
        return cls(
            name=name, part=part, fingerprint=shards.manifest.fingerprint, location=location, faces=len(shards.samples)
        )

    def to_mlflow_input(self) -> Any:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        source_type, location_key = SOURCE_TYPES.get(urlsplit(self.location).scheme, ("local", "uri"))
        dataset = Dataset(
            name=f"{self.name} ({self.part})",  # a run keeps one input of each name and digest
            digest=self.fingerprint[:8],
            source_type=source_type,
            source=json.dumps({location_key: self.location}),
            profile=json.dumps({"faces in the set": self.faces}),
        )
        return DatasetInput(dataset, [InputTag("mlflow.data.context", CONTEXTS.get(self.part, "evaluation"))])
