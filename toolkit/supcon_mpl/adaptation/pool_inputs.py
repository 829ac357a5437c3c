"""Select a pool's faces and the trusted real ones, and read the user's labels. No feature is computed."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from faceshards.shardset import UNLABELED, ShardSet
from faceshards.store.manifest import FAKE, REAL, CropSpec
from supcon_mpl.adaptation.labels import read_labels
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config, DataConfig
from supcon_mpl.data.selection.framing import MAX_SHIFT_FRACTION, apply_framing
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.subsets import check_domains, is_in_domains, is_in_split
from supcon_mpl.data.selection.training_data import open_sets, select_fake_share
from supcon_mpl.models.store import StoredModel
from supcon_mpl.probing.video_features import group_by_video
from supcon_mpl.training.trainer import select_training_data


@dataclass(frozen=True)
class PoolInputs:
    pool: Samples
    trusted: Samples | None
    labels: dict[int, int]
    """By `Samples.get_video_ids`."""
    listed_videos: set[int]
    """The videos in the label files, with or without a label. They are not suggested again."""

    @property
    def fingerprint(self) -> str:
        return "+".join(shards.manifest.fingerprint for shards in self.pool.sets)

    def get_fingerprints(self) -> dict[str, list[str]]:
        """Return, by setting, digests of the inputs that must not change when the run resumes."""
        video_ids = group_by_video(self.pool)[0].get_video_ids().tolist()
        labels = np.array([self.labels.get(video_id, UNLABELED) for video_id in video_ids], int)
        return {
            "data.unlabeled": [shards.manifest.fingerprint for shards in self.pool.sets],
            "pool.labels": [f"{zlib.crc32(labels.tobytes()):08x}"],
            "pool.real": [shards.manifest.fingerprint for shards in self.trusted.sets] if self.trusted else [],
        }


def read_pool_inputs(config: Config, pool: Samples, crop: CropSpec, trusted: Samples | None = None) -> PoolInputs:
    if config.pool.reveal:
        _require_labels(pool, f"pool.reveal={config.pool.reveal}")
    if config.pool.real:
        set_rows = [(shards, _select_trusted_rows(shards)) for shards in open_sets(config.pool.real).values()]
        trusted = apply_framing(Samples.from_sets(set_rows), crop, MAX_SHIFT_FRACTION)
    labels, listed_videos = read_labels(list(map(Path, config.pool.labels)), group_by_video(pool)[0])
    return PoolInputs(pool, trusted, labels, listed_videos)


def select_pool_inputs(config: Config, model: StoredModel) -> PoolInputs:
    """Return the inputs for adapting `model` in closed form, for which `data.labeled` may be empty."""
    data, crop = config.data.model_copy(update={"unlabeled_fake_share": None}), model.settings.crop
    if data.labeled:
        pool = select_training_data(config.model_copy(update={"data": data}), [model], needs_unlabeled=True).unlabeled
    else:
        pool = _select_pool(data, model)
    trusted = None
    if count := config.pool.reveal_real:
        _require_labels(pool, f"pool.reveal_real={count}")
        real_ids = np.unique(pool.get_video_ids()[pool.get_column("label") == REAL])
        if len(real_ids) <= count:
            raise UserError(f"pool.reveal_real={count} leaves none of the pool's {len(real_ids)} real videos; lower it")
        is_trusted = np.isin(pool.get_video_ids(), np.random.default_rng(config.seed).permutation(real_ids)[:count])
        pool, trusted = pool[~is_trusted], pool[is_trusted]
    pool = pool[select_fake_share(pool.get_video_ids(), pool.get_column("label"), config.data, config.seed)]
    return read_pool_inputs(config, pool, crop, trusted)


def _select_pool(settings: DataConfig, model: StoredModel) -> Samples:
    if not settings.unlabeled:
        raise UserError("no pool to adapt to; add data.unlabeled=SHARDS")
    sets, set_rows = open_sets(settings.unlabeled).values(), []
    check_domains(sets, settings.unlabeled_domains, "correct data.unlabeled_domains")
    seen = model.seen_groups
    excluded_groups = np.concatenate([seen.validated, seen.labeled]) if settings.unlabeled_apart else seen.validated
    for shards in sets:
        is_selected = is_in_split(shards, "train") & is_in_domains(shards, settings.unlabeled_domains)
        set_rows.append(
            (shards, np.flatnonzero(is_selected & ~shards.shares_group(excluded_groups))[: settings.unlabeled_samples])
        )
    if not any(len(rows) for _, rows in set_rows):
        raise UserError(
            f"the train split of {', '.join(settings.unlabeled)} has no videos other than the model's validation "
            "videos; pass other videos, or shard them with --split train"
        )
    return apply_framing(Samples.from_sets(set_rows), model.settings.crop, MAX_SHIFT_FRACTION)


def _select_trusted_rows(shards: ShardSet) -> np.ndarray:
    rows = np.flatnonzero(is_in_split(shards, "train") & (shards.samples["label"] != FAKE))
    if not len(rows):
        raise UserError(f"the train split of {shards.location} has no real videos; shard them with --split train")
    return rows


def _require_labels(pool: Samples, setting: str) -> None:
    if (pool.get_column("label") == UNLABELED).any():
        raise UserError(f"{setting} is for experiments, and needs a pool whose shards have labels; unset it")
