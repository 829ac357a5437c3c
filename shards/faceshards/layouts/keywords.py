"""Recognized spellings of class and split names."""

import re
from collections.abc import Sequence

from faceshards.errors import UserError
from faceshards.layouts.tree import SourceTree
from faceshards.source import TRAIN_OR_VAL, Source
from faceshards.store.manifest import FAKE, REAL, SPLITS, UNLABELED

CLASS_KEYWORDS = {
    **dict.fromkeys(["real", "reals", "0_real", "training_real"], REAL),
    **dict.fromkeys(["fake", "fakes", "1_fake", "training_fake"], FAKE),
}
NUMERIC_LABELS = {"0": REAL, "1": FAKE, "-1": UNLABELED}
SPLIT_KEYWORDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["train", "training"], ("train",)),
    **dict.fromkeys(["val", "valid", "validation", "dev"], ("val",)),
    **dict.fromkeys(["test", "testing"], ("test",)),
}


def allow_missing_splits(tree: SourceTree, sources: Sequence[Source]) -> None:
    """Allow train sources in val if no source is in val, and also in test if none is in test either."""
    user_splits = {source.splits for source in sources}
    if ("train",) in user_splits and ("val",) not in user_splits and not tree.options.split:
        allowed_splits = TRAIN_OR_VAL if ("test",) in user_splits else SPLITS
        tree.add_note(
            f"No {' or '.join(allowed_splits[1:])} split is specified, so its groups were sampled from train."
        )
        for source in sources:
            if source.splits == ("train",):
                source.splits = allowed_splits


def parse_label(value: object, location: str) -> int:
    text = str(value).strip().lower()
    label = CLASS_KEYWORDS.get(text, NUMERIC_LABELS.get(re.sub(r"[.,]0+$", "", text)))
    if label is None:
        raise UserError(f"{location}: the label {value!r} is not known; use real or fake (or 0 for real, 1 for fake)")
    return label


def parse_split(text: str, location: str) -> tuple[str, ...]:
    """Return the allowed splits for `text`, which are all splits if it is empty."""
    if text and text.lower() not in SPLIT_KEYWORDS:
        raise UserError(f"{location}: the split {text!r} is not known; use train, val or test, or leave it empty")
    return SPLIT_KEYWORDS.get(text.lower(), SPLITS)
