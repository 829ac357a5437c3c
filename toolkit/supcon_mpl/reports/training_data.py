"""Descriptions of a model's training data."""

from supcon_mpl.common.tables import TextTable
from supcon_mpl.models.store import DataProvenance, ModelSettings

ROLE_TITLES = {"labeled": "with labels", "pool": "as the unlabelled pool"}
"""The titles are also the keys of `trained_on` in the output of `compare --json`."""


def _format_generators(dataset: DataProvenance) -> str:
    names = list(dataset.domains)
    if dataset.unlabeled_faces:
        names.append("not known")
    return ", ".join(names) or "none"


def _describe_use(dataset: DataProvenance) -> str:
    return f"as a pool, {dataset.adaptation.describe()}" if dataset.adaptation else ROLE_TITLES[dataset.role]


def build_data_table(settings: ModelSettings) -> TextTable:
    rows = [
        [
            dataset.name,
            dataset.fingerprint[:8],
            _describe_use(dataset),
            f"{dataset.faces:,}",
            f"{dataset.videos:,}",
            _format_generators(dataset),
        ]
        for dataset in settings.data
    ]
    return TextTable("Trained on", ["set", "fingerprint", "used", "faces", "videos", "generators"], rows)


def describe_data_by_role(settings: ModelSettings) -> dict[str, str]:
    """Return a one-line description of the shard sets in each role."""
    descriptions = {}
    for role, title in ROLE_TITLES.items():
        parts = [
            f"{dataset.name} ({dataset.faces:,} faces of {dataset.videos:,} videos; "
            f"generators: {_format_generators(dataset)}"
            + (f"; {dataset.adaptation.describe()})" if dataset.adaptation else ")")
            for dataset in settings.data
            if dataset.role == role
        ]
        if not settings.data_is_complete:
            generators = f" (generators: {', '.join(settings.domains) or 'none'})" if role == "labeled" else ""
            parts.append(f"not recorded{generators}")
        descriptions[title] = ", ".join(parts) or "nothing"
    return descriptions
