"""Pairing of each fake with its original, based on filenames."""

import re
from collections.abc import Sequence

from faceshards.layouts.tree import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, SourceTree, get_stem
from faceshards.source import Source
from faceshards.store.manifest import FAKE, REAL

NAME_TOKEN = re.compile(r"[^\W_]+")
CLASS_TOKENS = {"real", "fake", "original", "orig"}
FACEFORENSICS_NAME = re.compile(r"(\d{3}) (\d{3})")
CELEB_DF_NAME = re.compile(r"(id\d+) id\d+ (\d{4})")
MAX_NAME_TOKENS = 12


def link_by_name(tree: SourceTree, sources: Sequence[Source]) -> None:
    """Link inputs with equal names, and link each fake to the real whose name it contains."""
    # If the numbering restarts in each split, names are comparable only within a split.
    splits_by_name: dict[str, tuple[str, ...]] = {}
    clips = (source for source in sources if source.label == REAL and not _is_standalone_image(source))
    numbering_restarts = any(
        splits_by_name.setdefault(_normalize_name(source), source.splits) != source.splits for source in clips
    )

    def get_scope(source: Source) -> str:
        return " ".join(source.splits) if numbering_restarts or _is_standalone_image(source) else ""

    real_links = {f"{get_scope(source)}/{_normalize_name(source)}" for source in sources if source.label == REAL}
    fake_count = paired_count = 0
    for source in sources:
        name, prefix = _normalize_name(source), get_scope(source)
        links = [f"{prefix}/{part}" for part in (name, *_parse_original_names(name))]
        if source.label != REAL and not real_links.intersection(links):
            links += [link for part in _list_token_ngrams(name) if (link := f"{prefix}/{part}") in real_links][:1]
        # The numbering restarts in each album, so the names of album images create no links.
        if not (_is_standalone_image(source) and source.links):
            source.links += tuple(links)
        fake_count += source.label == FAKE
        paired_count += source.label == FAKE and not real_links.isdisjoint(source.links)
    if real_links and paired_count < fake_count:
        tree.add_note(
            f"Names pair {paired_count or 'none'} of the {fake_count:,} fakes with a real. Only near-duplicate faces "
            "keep the others in one split with their source; to guarantee it, name them after it (0007.mp4, "
            "0007_fake.mp4) or list the files in a CSV with a group column."
        )


def _is_standalone_image(source: Source) -> bool:
    """Return whether `source` is an image, as opposed to a one-frame video named after its directory or sequence."""
    return source.is_single_image and (source.images[0].offset > 0 or source.name.lower().endswith(IMAGE_EXTENSIONS))


def _normalize_name(source: Source) -> str:
    """Return the lowercase tokens of the name, without the extension and `CLASS_TOKENS`."""
    name = source.name.rpartition("/")[2].casefold()
    tokens = NAME_TOKEN.findall(get_stem(name) if name.endswith(VIDEO_EXTENSIONS + IMAGE_EXTENSIONS) else name)
    return " ".join(token for token in tokens if token not in CLASS_TOKENS) or source.name


def _parse_original_names(name: str) -> tuple[str, ...]:
    if match := FACEFORENSICS_NAME.fullmatch(name):
        return match.groups()
    if match := CELEB_DF_NAME.fullmatch(name):
        return (" ".join(match.groups()),)
    return ()


def _list_token_ngrams(name: str) -> list[str]:
    """Return the token n-grams of `name`, ordered by decreasing length and then by position."""
    tokens = name.split()[:MAX_NAME_TOKENS]
    lengths = range(len(tokens), 0, -1)
    return [" ".join(tokens[index : index + length]) for length in lengths for index in range(len(tokens) - length + 1)]
