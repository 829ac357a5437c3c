"""The files that show a pool's faces to the user: the videos to label, and those that are predicted fake."""

import base64
import textwrap
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader

from faceshards.filesystem.outputs import OutputDirectory
from faceshards.grouping.contact_sheets import COLUMN_COUNT, ROW_COUNT, render_contact_sheet
from supcon_mpl.adaptation.labels import TO_LABEL_FILE, format_label_template, get_video_names
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.probing.video_features import group_by_video

CONTACT_SHEET_FILE, LABELING_PAGE_FILE = "called-fake.png", "to-label.html"
FRAMES_ON_PAGE, CAPTION_LINE_LENGTH = 4, 20


def write_suggestions(files: OutputDirectory, pool: Samples, indices: np.ndarray, scores: np.ndarray) -> None:
    """Write the label file and its page for the videos at `indices`. `scores` has one value for each of them."""
    if not len(indices) or (files.path / TO_LABEL_FILE).exists():  # the user may be editing it
        return
    videos, video_indices = group_by_video(pool)
    entries = []
    for index, name, score in zip(indices, get_video_names(videos[indices]), scores, strict=True):
        faces = pool[video_indices == index][:FRAMES_ON_PAGE]
        jpegs = (shards.read_jpeg(row) for shards, rows in faces.iter_set_rows() for row in rows)
        entries.append({"name": name, "score": score, "jpegs": [base64.b64encode(jpeg).decode() for jpeg in jpegs]})
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template(LABELING_PAGE_FILE)
    files.write_text(LABELING_PAGE_FILE, template.render(videos=entries, label_file=TO_LABEL_FILE))
    files.write_text(TO_LABEL_FILE, format_label_template(videos[indices], scores, files.path))


def write_contact_sheet(
    files: OutputDirectory, videos: Samples, scores: np.ndarray, is_fake: np.ndarray, was_fake: np.ndarray
) -> Path | None:
    """Write a contact sheet of the videos that are predicted fake, if any.

    Those whose prediction changed come first, sampled evenly by score rank so that uncertain ones are included.
    """
    by_score = np.argsort(-scores, kind="stable")
    fakes = by_score[is_fake[by_score]]
    if not len(fakes):
        return None
    newly_fake, capacity = fakes[~was_fake[fakes]], COLUMN_COUNT * ROW_COUNT
    newly_fake = newly_fake[np.linspace(0, len(newly_fake) - 1, min(capacity, len(newly_fake))).astype(int)]
    indices = np.r_[newly_fake, fakes[was_fake[fakes]]][:capacity]
    title = (
        f"{len(indices)} of the {len(fakes):,} videos now predicted fake; "
        f"the first {len(newly_fake)} were predicted real before"
    )
    captions = [
        "\n".join([f"{score:.2f}", *textwrap.wrap(name[-2 * CAPTION_LINE_LENGTH :], CAPTION_LINE_LENGTH)[-2:]])
        for name, score in zip(get_video_names(videos[indices]), scores[indices], strict=True)
    ]
    with files.stage_file(CONTACT_SHEET_FILE) as temporary_path:
        render_contact_sheet(videos.sets[0], videos.rows[indices], title, captions).save(temporary_path)
    return files.path / CONTACT_SHEET_FILE
