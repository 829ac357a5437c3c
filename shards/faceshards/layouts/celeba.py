"""CelebA: all real. The images of one person form one group."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from faceshards.layouts.clips import find_dataset_directories
from faceshards.layouts.keywords import CLASS_KEYWORDS
from faceshards.layouts.labelfiles import read_list
from faceshards.layouts.tree import SourceTree, get_stem
from faceshards.source import Source
from faceshards.store.manifest import FAKE, REAL, SPLITS

DIRECTORY_NAMES = ("img_align_celeba", "img_align_celeba_png", "img_celeba")
PARTITIONS: dict[str | None, tuple[str, ...]] = {None: SPLITS, "0": ("train",), "1": ("val",), "2": ("test",)}


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    get_annotations = cache(lambda root: _read_annotations(tree, root))
    for directory, root, _ in find_dataset_directories(tree, DIRECTORY_NAMES):
        if any(CLASS_KEYWORDS.get(part.lower()) == FAKE for part in directory.parts):
            continue
        # Archives unpack to Img/img_align_celeba or img_align_celeba/img_align_celeba.
        partitions, person_ids = get_annotations(
            root.parent if root.name.lower() in ("img", *DIRECTORY_NAMES) else root
        )
        for file in directory.pop_images():
            name = get_stem(file)
            ids = (f"celeba/{name}", f"celeba/person/{person_ids[name]}") if name in person_ids else (f"celeba/{name}",)
            yield directory.create_source(file, REAL, ids=ids, splits=PARTITIONS[partitions.get(name)])


def _read_annotations(tree: SourceTree, root: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the partition and the person ID of each image name."""

    def read_mapping(name: str, value_pattern: str, fallback_note: str) -> dict[str, str]:
        path = tree.find_file(f"{name}.txt", root) or tree.find_file(f"{name}.csv", root)
        if not path:
            tree.add_note(f"CelebA's {name}.txt should be in {root}. {fallback_note}")
            return {}
        return {
            match[1]: match[2] for match in read_list(path, rf"(\d{{6}})\.\w+\W+({value_pattern})\b", "162771.jpg 1")
        }

    return (
        read_mapping(
            "list_eval_partition", "[012]", "Groups were split randomly instead, so this is not the official split."
        ),
        read_mapping(
            "identity_CelebA",
            r"\d+",
            "Each image is a separate group instead, so a person can be in two splits.",
        ),
    )
