"""User options for building a shard set."""

from dataclasses import dataclass

from faceshards.errors import UserError

MIN_SIZE, MAX_SIZE = 16, 2048


@dataclass(frozen=True)
class ShardOptions:
    size: int = 256
    margin: float = 1.3
    frames: int | None = 32  # None selects every frame
    cropped: bool = False
    split: str | None = None
    layout: str | None = None
    compression: str | None = None  # FaceForensics++: read only raw, c23 or c40
    image_folders: str | None = None  # "frames" or "stills"; None infers it from the images
    as_published: bool = False
    seed: int = 0
    workers: int | None = None  # None uses every core
    part: tuple[int, int] = (1, 1)  # this process's part of the inputs: (2, 8) is the second of eight
    node_part: tuple[int, int] = (1, 1)  # the same, among the parts that share this node's GPUs
    overwrite: bool = False
    samples_per_tar: int = 2000

    def __post_init__(self) -> None:
        rules = {
            f"--size must be from {MIN_SIZE} to {MAX_SIZE}": MIN_SIZE <= self.size <= MAX_SIZE,
            "--margin must be from 0.5 to 4": 0.5 <= self.margin <= 4,
            "--frames must be at least 1, or `all`": self.frames is None or self.frames >= 1,
            "--split must be train, val or test": self.split in (None, "train", "val", "test"),
            "--seed must not be negative": self.seed >= 0,
            "--workers must be at least 1": self.workers is None or self.workers >= 1,
            "--part must be K/N with K from 1 to N": 1 <= self.part[0] <= self.part[1],
        }
        for rule, is_satisfied in rules.items():
            if not is_satisfied:
                raise UserError(rule)


DEFAULT_SHARD_OPTIONS = ShardOptions()
