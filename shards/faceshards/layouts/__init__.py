"""Dataset layouts, which map files to labeled inputs.

A layout is a module whose `scan_tree(tree)` removes the inputs that it recognizes from `tree` and yields them.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from faceshards.errors import UserError
from faceshards.layouts import custom
from faceshards.layouts.guides import attach_masks_and_originals
from faceshards.layouts.tree import SourceTree
from faceshards.options import DEFAULT_SHARD_OPTIONS, ShardOptions
from faceshards.plugins import is_plugin, resolve_class
from faceshards.source import Source
from faceshards.store.manifest import SYNTHETIC_MARKER, SkippedInput

# Each layout sees only the files that earlier layouts left, so one directory can contain several datasets.
LAYOUTS = (
    "df40",
    "faceforensics",
    "celebdf",
    "dfdc",
    "dfdc_preview",
    "deeperforensics",
    "celeba",
    "ffhq",
    "folders",
    "stylegan",
)
# Tried in order until one yields an input, and only if no entry of LAYOUTS did.
FALLBACK_LAYOUTS = ("webdataset", "csv", "unlabeled")
# The layouts whose module is not named like the `--layout` value.
LAYOUT_MODULES = {"folders": "directories"}


@dataclass
class SourceListing:
    sources: list[Source]
    layouts: list[str]
    notes: list[str]
    skipped: list[SkippedInput]
    synthetic: bool


def scan_source(source: Path, options: ShardOptions = DEFAULT_SHARD_OPTIONS) -> SourceListing:
    if options.layout and options.layout not in (*LAYOUTS, *FALLBACK_LAYOUTS) and not is_plugin(options.layout):
        layout_names = ", ".join([*LAYOUTS, *FALLBACK_LAYOUTS])
        raise UserError(
            f"there is no layout {options.layout!r}; choose from {layout_names}, or pass a custom module:Class"
        )
    if not source.exists():
        raise UserError(f"{source} does not exist; pass a directory of videos or images, or a CSV file")
    tree = SourceTree(source, options)
    sources_by_layout = {name: _run_layout(name, tree) for name in ([options.layout] if options.layout else LAYOUTS)}
    for name in () if options.layout else FALLBACK_LAYOUTS:
        if not any(sources_by_layout.values()):
            sources_by_layout[name] = _run_layout(name, tree)
    layouts = [name for name, sources in sources_by_layout.items() if sources]
    if not layouts:
        raise _create_no_inputs_error(source, tree)
    tables = [file for file in tree.directories[0].other_files if file.lower().endswith(".csv")]
    if "csv" not in layouts and len(tables) == 1:
        tree.add_note(f"To read labels, groups or splits from {tables[0]}, pass that file as the source.")
    for directory in tree.directories:
        tars = [file for file in directory.other_files if file.lower().endswith(".tar") and "webdataset" not in layouts]
        for file in directory.videos + directory.images + tars:
            tree.record_skip(directory.get_relative_name(file), f"has no label in the {' or '.join(layouts)} layout")
    sources = sorted((source for name in layouts for source in sources_by_layout[name]), key=lambda source: source.name)
    sources = attach_masks_and_originals(tree, sources)
    synthetic = bool(tree.find_file(SYNTHETIC_MARKER)) or any(
        (directory / SYNTHETIC_MARKER).exists() for directory in source.parents[:2]
    )
    return SourceListing(sources, layouts, tree.notes, tree.skipped, synthetic)


def _run_layout(layout: str, tree: SourceTree) -> list[Source]:
    if is_plugin(layout):
        return list(custom.scan_tree(resolve_class(layout, custom.Layout, {}, "--layout")(), tree))
    return list(import_module(f"{__name__}.{LAYOUT_MODULES.get(layout, layout)}").scan_tree(tree))


def _create_no_inputs_error(source: Path, tree: SourceTree) -> UserError:
    if tree.skipped:
        return UserError(f"nothing in {source} can be used; {tree.skipped[0].path}: {tree.skipped[0].reason}")
    if tree.options.layout == "unlabeled":  # it accepts every video and image
        return UserError(f"{source} holds no videos or images")
    if tree.options.layout:
        return UserError(f"nothing in {source} matches the {tree.options.layout} layout; omit --layout")
    return UserError(f"{source} holds no videos or images; put them in subdirectories named real and fake")
