"""Warnings about inputs that were still usable."""

from collections.abc import Mapping, Sequence
from enum import StrEnum


class DecodeWarning(StrEnum):
    """The values are stored in extraction logs: changing one prevents an unfinished set from resuming."""

    DAMAGED = "Damaged or cut-off videos, of which only the frames that decode were used"
    SCENE_CUT = "Videos that seem to cut to another person, of which only the person seen most was kept"
    ALTERED_FACE_SELECTED = (
        "Fakes with several people, of which the face under the mask, or that differs from the real, was kept"
    )
    ALTERED_FACE_UNKNOWN = (
        "Fakes with several people and no mask or real that tells who was altered, so the kept face may be real"
    )


def summarize_warnings(names: Mapping[DecodeWarning, Sequence[str]]) -> list[str]:
    """Return one note per warning. `names` maps a warning to the names of the affected inputs."""
    return [
        f"{warning}: {len(names[warning]):,}, such as {min(names[warning])}."
        for warning in DecodeWarning
        if names.get(warning)
    ]
