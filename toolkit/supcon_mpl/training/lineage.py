"""Read a run's settings and ancestors. The run may be untrusted, so nothing is imported from it or written to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from supcon_mpl.config.schema import Config
from supcon_mpl.config.yaml_files import flatten_dict, read_yaml
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.probing.feature_store import FEATURES, FeatureStore
from supcon_mpl.training.run_directory import CONFIG

MAX_ANCESTORS = 20


def read_run_settings(run: Path) -> dict[str, Any]:
    """Return the settings of `run` by dotted key. The result is empty for an export."""
    return flatten_dict(read_yaml(run / CONFIG)) if (run / CONFIG).is_file() else {}


def open_feature_store(
    config: Config, run: Path, distributed: DistributedContext, other_runs: Sequence[Path] = ()
) -> FeatureStore:
    """Return the store of `run`, which also reads the features of its ancestors and of `other_runs`."""
    ancestor_caches = distributed.run_on_rank_zero(
        lambda: _find_ancestor_caches(config.model.init or config.model.teacher_init)
    )
    return FeatureStore(
        Path(config.data.feature_cache or run / FEATURES), [*ancestor_caches, *(path / FEATURES for path in other_runs)]
    )


def _find_ancestor_caches(init_path: str | None) -> list[Path]:
    """Return the feature cache directories of the run at `init_path` and of its `model.init` ancestors."""
    directories: list[Path] = []
    while init_path and len(directories) < MAX_ANCESTORS:
        settings = read_run_settings(Path(str(init_path)))
        directories.append(Path(str(settings.get("data.feature_cache") or Path(str(init_path), FEATURES))))
        init_path = settings.get("model.init")
    return directories
