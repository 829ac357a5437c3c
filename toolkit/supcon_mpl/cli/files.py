"""List the bundled recipes, protocols, hardware profiles, launcher files and benchmarks, or copy them out."""

import argparse
from pathlib import Path

from supcon_mpl.common.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as launchers, or supcon-mpl (default: all)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="copy them here; nothing is overwritten")


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.config.yaml_files import get_bundle_directory

    root = get_bundle_directory()
    paths = (
        path
        for subdirectory in ("configs", "launchers", "benchmarks")
        for path in sorted((root / subdirectory).rglob("*"))
    )
    files = [path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"]
    for name in args.names:
        if not any(_matches_name(file, name) for file in files):
            raise UserError(f"no bundled file or directory is named '{name}'; `supcon-mpl files` lists them")
    files = [file for file in files if not args.names or any(_matches_name(file, name) for name in args.names)]
    if args.out:
        _copy_files(files, root, args.out)
    print(*((args.out or Path()) / file for file in files), sep="\n")


def _matches_name(file: Path, name: str) -> bool:
    return name.rstrip("/") in (*file.parts, file.stem, str(file), str(file.parent))


def _copy_files(files: list[Path], root: Path, output_directory: Path) -> None:
    from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors

    directory = OutputDirectory(output_directory, "files")
    with translate_write_errors(output_directory):
        for file in files:
            if (output_directory / file).exists() and (output_directory / file).read_bytes() != (
                root / file
            ).read_bytes():
                raise UserError(f"{output_directory / file} exists, and differs; move it, or give another --out")
        missing = [file for file in files if not (output_directory / file).exists()]
        directory.check_writable(*(file.as_posix() for file in missing))
        for file in missing:
            directory.ensure_marker().write_bytes(file.as_posix(), (root / file).read_bytes())
