"""Inference of a fake's generator from its directory names."""

import re
from collections.abc import Container, Sequence

from faceshards.layouts.keywords import CLASS_KEYWORDS, SPLIT_KEYWORDS

GENERIC_DIRECTORIES = {"videos", "frames", "images", "faces", *CLASS_KEYWORDS, *SPLIT_KEYWORDS}
# Directories that partition a download or describe its storage format.
STORAGE_DIRECTORY_NAME = re.compile(r"(part|batch|chunk|fold|shard|set|split|data|dataset|c|raw|crops|cropped)?\d*")
KNOWN_GENERATOR_NAME = re.compile(
    "deepfakes|face2face|faceswap|neuraltextures|faceshifter|simswap|inswapper|deepfacelab|fsgan|facefusion|roop"
    r"|wav2lip|sadtalker|fomm|(pro|star|big|cycle|gau|att)gan(v?\d)?|stablediffusion\w*|sdxl|midjourney\w*|dalle\d?"
)


def is_known_generator(directory: str) -> bool:
    return bool(KNOWN_GENERATOR_NAME.fullmatch(_normalize_name(directory)))


def infer_generator(ancestors: Sequence[str], descendants: Sequence[str], subjects: Container[str] = ()) -> str | None:
    """Return the directory name that most likely identifies the generator, or None.

    `ancestors` and `descendants` are the path components above and below the class directory. `subjects` are
    directory names that also contain reals.
    """
    ancestors = [
        part
        for part in ancestors
        if part.lower() not in GENERIC_DIRECTORIES and not STORAGE_DIRECTORY_NAME.fullmatch(_normalize_name(part))
    ]
    descendants = [part for part in descendants if part.lower() not in GENERIC_DIRECTORIES]
    known_generators = [part for part in (*descendants, *reversed(ancestors)) if is_known_generator(part)]
    specific_names = [
        part
        for part in descendants
        if part not in subjects and not STORAGE_DIRECTORY_NAME.fullmatch(_normalize_name(part))
    ]
    return next(iter([*known_generators, *specific_names, *ancestors, *descendants]), None)


def _normalize_name(directory: str) -> str:
    return re.sub(r"[\s_.-]", "", directory.lower())
