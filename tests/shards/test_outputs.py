import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from faceshards.errors import UserError
from faceshards.filesystem import outputs
from faceshards.filesystem.outputs import MARKER_DIRECTORY, OutputDirectory
from faceshards.store.legacy import list_shard_set_files


def read_contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and MARKER_DIRECTORY not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def write_model(directory, text):
    with directory.stage_directory("model") as temporary_directory:
        for name in ("weights", "settings"):
            (temporary_directory / name).write_text(text)


def test_only_recorded_files_are_replaced_or_removed(tmp_path):
    (tmp_path / "config.yaml").write_text("user content")
    directory = OutputDirectory(tmp_path, "run")
    assert not directory.is_managed and directory.has_untracked_files()
    write_model(directory.ensure_marker(), "first")
    (tmp_path / "model/notes").write_text("user content")
    write_model(directory, "second")
    for operation in (
        directory.check_writable,
        directory.reserve_file,
        lambda name: directory.write_text(name, "tool content"),
    ):
        for name in ("config.yaml", "config.yaml/below", "model/notes"):
            with pytest.raises(UserError, match="did not write"):
                operation(name)
    assert read_contents(tmp_path)["model/weights"] == "second"
    directory.remove_files("model", "config.yaml")
    assert read_contents(tmp_path) == {"config.yaml": "user content", "model/notes": "user content"}


def test_modified_file_is_preserved(tmp_path):
    directory = OutputDirectory(tmp_path, "report").ensure_marker()
    directory.write_text("results.md", "tool content")
    (tmp_path / "results.md").write_text("user content")
    directory.remove_files("results.md")
    directory.write_text("results.md", "new")
    assert read_contents(tmp_path) == {"edited-results.md": "user content", "results.md": "new"}


def test_output_kinds_do_not_overwrite_each_other(tmp_path):
    OutputDirectory(tmp_path, "experiment").ensure_marker().write_text("report.html", "of the experiment")
    with pytest.raises(UserError, match="did not write"):
        OutputDirectory(tmp_path, "comparison").ensure_marker().write_text("report.html", "of the comparison")


def test_copied_directory_is_still_managed(tmp_path):
    write_model(OutputDirectory(tmp_path / "run", "run").ensure_marker(), "first")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile)
    write_model(OutputDirectory(tmp_path / "copy", "run"), "second")
    assert read_contents(tmp_path / "copy") == {"model/settings": "second", "model/weights": "second"}


@pytest.mark.parametrize("previous_text", [None, "old"])
def test_directory_replacement_is_atomic_after_a_kill(tmp_path, previous_text):
    """Snapshot the directory before every change: each snapshot is the state after a kill at that point."""
    directory, numbers = OutputDirectory(tmp_path / "run", "run").ensure_marker(), count()
    if previous_text:
        write_model(directory, previous_text)

    def wrap_with_snapshot(operation):
        def snapshot_and_call(*arguments, **options):
            shutil.copytree(directory.path, tmp_path / f"killed-{next(numbers)}")
            return operation(*arguments, **options)

        return snapshot_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, wrap_with_snapshot(getattr(Path, name)))
        write_model(directory, "new")
    outcomes = set()
    for snapshot in tmp_path.glob("killed-*"):
        assert len({path.read_text() for path in snapshot.glob("model/[ws]*")}) <= 1
        assert not OutputDirectory(snapshot, "run").has_untracked_files()
        OutputDirectory(snapshot, "run").recover_writes()
        text = read_contents(snapshot).get("model/weights")
        assert read_contents(snapshot) == ({"model/weights": text, "model/settings": text} if text else {})
        outcomes.add(text)
    assert outcomes == {previous_text, "new"}


def test_concurrent_writers_share_a_directory(tmp_path):
    def write_log(part):
        directory = OutputDirectory(tmp_path / "set", "shards").ensure_marker()
        directory.reserve_file(f"unfinished/{part}.jsonl").write_text("line")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_log, range(16)))
    directory = OutputDirectory(tmp_path / "set", "shards")
    assert len(directory.list_files("unfinished")) == 16 and not directory.has_untracked_files()
    directory.remove_files("unfinished")
    assert [path.name for path in directory.path.iterdir()] == [MARKER_DIRECTORY]


def test_records_cannot_refer_outside_the_directory(tmp_path):
    directory = OutputDirectory(tmp_path / "run", "run").ensure_marker()
    (tmp_path / "outside").write_text("user content")
    directory._save_record(outputs.FileRecord(name="../outside"))
    directory.remove_files("", "../outside")
    assert read_contents(tmp_path) == {"outside": "user content"}


def test_filenames_alone_do_not_identify_a_shard_set(tmp_path):
    (tmp_path / "unfinished").mkdir()
    for name in ("manifest.json", "skipped.json", "train-00000.tar", "unfinished/lock", "unfinished/a.jsonl"):
        (tmp_path / name).write_text(json.dumps({"format_version": 1}))
    assert not OutputDirectory(tmp_path, "shards", list_shard_set_files).is_managed
