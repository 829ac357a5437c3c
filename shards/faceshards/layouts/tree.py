"""A single walk of the source directory. Layouts remove their inputs from it, so no file is read twice."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from faceshards.media.kinds import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, find_animations, is_video
from faceshards.options import ShardOptions
from faceshards.source import ImageRef, Source, escape_filename
from faceshards.store.manifest import LABEL_NAMES, MANIFEST_FILENAME, SKIPPED_FILENAME, WORK_DIRECTORY, SkippedInput

UNSUPPORTED_EXTENSIONS = (".zip", ".rar", ".7z", ".tgz", ".gz")
IGNORED_NAMES = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
LAST_NUMBER = re.compile(r"(\d{1,9})\D*$")


@dataclass
class ScannedDirectory:
    path: Path
    parts: tuple[str, ...]  # relative to the source directory
    videos: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)

    def get_relative_name(self, file: str = "") -> str:
        return escape_filename("/".join([*self.parts, file] if file else self.parts) or self.path.name)

    def create_source(self, file: str, label: int, domain: str | None = None, **source_fields: Any) -> Source:
        """Create the source for one video file or one image."""
        path = f"{self.path}/{file}"
        media = {"video": path} if is_video(path) else {"images": (ImageRef(path),)}
        return Source(self.get_relative_name(file), label, domain or LABEL_NAMES[label], **(source_fields | media))

    def create_frames_source(
        self, files: Sequence[str], label: int, domain: str | None = None, **source_fields: Any
    ) -> Source:
        """Create one source from `files`, the frames of one video."""
        matches = [LAST_NUMBER.search(get_stem(file)) for file in files]
        frame_numbers: Sequence[int] = [int(match[1]) for match in matches if match]
        if len(set(frame_numbers)) < len(files):
            frame_numbers = range(len(files))
        images = tuple(
            ImageRef(f"{self.path}/{file}", number) for number, file in sorted(zip(frame_numbers, files, strict=True))
        )
        return Source(self.get_relative_name(), label, domain or LABEL_NAMES[label], images=images, **source_fields)

    def pop_videos(self) -> list[str]:
        files, self.videos = self.videos, []
        return files

    def pop_images(self) -> list[str]:
        files, self.images = self.images, []
        return files


class SourceTree:
    def __init__(self, source: Path, options: ShardOptions) -> None:
        self.options = options
        self.notes: list[str] = []
        self.skipped: list[SkippedInput] = []
        self.source_file = source if source.is_file() else None
        self.root = source.parent if self.source_file else source
        self.directories = (
            [self._classify_files(self.root, (), [source.name])]
            if self.source_file
            else list(self._walk_directory(source, ()))
        )

    def add_note(self, text: str) -> None:
        if (text := escape_filename(text)) not in self.notes:
            self.notes.append(text)

    def record_skip(self, name: str, reason: str) -> None:
        self.skipped.append(SkippedInput(path=escape_filename(name), reason=escape_filename(reason)))

    def find_file(self, name: str, root: Path | None = None) -> Path | None:
        """Return the shallowest file called `name` (case-insensitive) below the dataset `root`, or None."""
        root = root or self.root
        candidates = [
            directory.path / file
            for directory in self.directories
            for file in directory.other_files
            if file.lower() == name.lower()
        ]
        candidates += [
            root / subdirectory / name for subdirectory in ("", "splits", "lists/splits")
        ]  # may be outside self.root
        candidates = [path for path in candidates if path.is_relative_to(root) and path.is_file()]
        return min(candidates, key=lambda path: len(path.parts), default=None)

    def get_relative_parts(self, path: Path) -> tuple[str, ...]:
        return Path(os.path.relpath(path, self.root)).parts

    def scan_directory(self, path: Path) -> ScannedDirectory:
        """List the directory `path`, which may be outside `self.root`."""
        return next(self.walk_subtree(path), ScannedDirectory(path, self.get_relative_parts(path)))

    def walk_subtree(self, path: Path) -> Iterator[ScannedDirectory]:
        """Yield `path` and its descendants, including files that layouts have already removed from the tree."""
        return self._walk_directory(path, self.get_relative_parts(path))

    def _walk_directory(
        self, path: Path, parts: tuple[str, ...], ancestors: tuple[Path, ...] = ()
    ) -> Iterator[ScannedDirectory]:
        if (resolved_path := path.resolve()) in ancestors:  # a symlink cycle
            return
        files, subdirectories = [], []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.name.startswith(".") and entry.name.lower() not in IGNORED_NAMES:
                        if entry.is_dir():
                            subdirectories.append(entry.name)
                        elif entry.is_file() or not Path(entry).exists():  # reading a FIFO would block
                            files.append(entry.name)
        except OSError as error:
            self.record_skip("/".join(parts) or str(path), f"cannot list the directory: {error.strerror}")
        if parts and (
            {MANIFEST_FILENAME, SKIPPED_FILENAME} <= set(files) or any((path / WORK_DIRECTORY).glob("*.faces"))
        ):
            return  # a shard set, possibly the current output
        yield self._classify_files(path, parts, files)
        for name in sorted(subdirectories):
            yield from self._walk_directory(path / name, (*parts, name), (*ancestors, resolved_path))

    def _classify_files(self, path: Path, parts: tuple[str, ...], files: list[str]) -> ScannedDirectory:
        directory = ScannedDirectory(path, parts)
        for file in sorted(files):
            lowercase_name = file.lower()
            if lowercase_name.endswith(UNSUPPORTED_EXTENSIONS):
                self.record_skip(directory.get_relative_name(file), "unsupported file type; unpack or convert it")
            elif lowercase_name.endswith(VIDEO_EXTENSIONS):
                directory.videos.append(file)
            else:
                (directory.images if lowercase_name.endswith(IMAGE_EXTENSIONS) else directory.other_files).append(file)
        if animations := find_animations(path, directory.images):
            directory.videos = sorted([*directory.videos, *animations])
            directory.images = [file for file in directory.images if file not in animations]
        return directory


def get_stem(file: str) -> str:
    return file.rpartition(".")[0] or file
