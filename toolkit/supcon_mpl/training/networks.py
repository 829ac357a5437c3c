"""Initialize the teacher and the student, and carry their weights from one stage to the next."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import Config, ModelConfig
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.backbones import find_architecture, uses_quickgelu
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.models.store import StoredModel, load_model
from supcon_mpl.models.tuning import merge_lora_weights
from supcon_mpl.training.batch_source import BatchSource
from supcon_mpl.training.checkpoints import Checkpoint
from supcon_mpl.training.plan import Stage
from supcon_mpl.training.weights import ROLES, Weights, copy_weights, restore_weights


def create_model_spec(model: ModelConfig, trained_backbones: Sequence[str] = ()) -> ModelSpec:
    """Resolve `model` to a `ModelSpec`, which may query a model hub.

    Weights that were trained as one of `trained_backbones` keep that backbone's activation function.
    """
    name, arguments = find_architecture(model.backbone, all(map(uses_quickgelu, trained_backbones)))
    return ModelSpec(name, model.size, model.classifier, arguments, tuple(model.readouts))


def get_spec_settings(model_spec: ModelSpec) -> dict[str, Any]:
    return {
        "model.backbone": model_spec.backbone,
        "model.size": model_spec.size,
        "model.classifier": model_spec.classifier,
        "model.readouts": list(model_spec.readouts),
    }


def load_starting_models(model: ModelConfig) -> dict[str, StoredModel]:
    """Load the models of `model.init` and `model.teacher_init`, by role."""
    paths = {"teacher": model.teacher_init or model.init, "student": model.init}
    load = cache(load_model)
    return {role: load(Path(path)) for role, path in paths.items() if path}


def resolve_model_spec(
    model: ModelConfig, ancestors: Mapping[str, StoredModel], checkpoint_backbones: Sequence[str] = ()
) -> ModelSpec:
    model_spec = create_model_spec(
        model, [*checkpoint_backbones, *(stored.settings.backbone for stored in ancestors.values())]
    )
    for role, ancestor in ancestors.items():
        ancestor_spec = ancestor.settings.model_spec
        model_spec = replace(model_spec, arguments=model_spec.arguments or ancestor_spec.arguments)
        if ancestor_spec != model_spec:
            path = model.teacher_init if role == "teacher" and model.teacher_init else model.init
            current_settings = get_spec_settings(model_spec)
            differing = {
                key: value for key, value in get_spec_settings(ancestor_spec).items() if value or current_settings[key]
            }
            overrides = " ".join(f"{key}={value}".replace(" ", "").replace("'", "") for key, value in differing.items())
            raise UserError(f"{path} has a different architecture; set {overrides}")
    return model_spec


def create_detector(config: Config, model_spec: ModelSpec, role: str) -> Detector:
    """Build a detector with the backbone's pretrained weights, and new layers seeded by `role`."""
    torch.manual_seed(len(ROLES) * config.seed + ROLES.index(role))
    model = config.model
    pretrained_name = model.backbone if model.pretrained else None
    return model_spec.build(Path(model.weights) if model.weights else pretrained_name)


def create_initial_student(
    config: Config, model_spec: ModelSpec, distributed: DistributedContext, ancestors: Mapping[str, StoredModel]
) -> Detector:
    """Return the complete student as it is before this run, with an unshared head. Every rank must call this."""
    ancestor, teacher = ancestors.get("student"), ancestors.get("teacher")
    if ancestor:
        student = ancestor.detector.with_head(deepcopy(ancestor.detector.get_head()))
    else:
        student = distributed.run_on_rank_zero(partial(create_detector, config, model_spec, "student"))
    if config.model.tune == "head" and teacher and not _have_same_backbone(student, teacher.detector):
        raise UserError(
            "with model.tune=head, the teacher and the student must have the same backbone weights; "
            "set model.init to the teacher's run"
        )
    return student


class NetworkWeights:
    """The weights of the teacher and the student between stages."""

    def __init__(
        self,
        config: Config,
        model_spec: ModelSpec,
        distributed: DistributedContext,
        ancestors: Mapping[str, StoredModel],
        batch_source: BatchSource,
    ) -> None:
        self._config, self._model_spec, self._distributed, self._batch_source = (
            config,
            model_spec,
            distributed,
            batch_source,
        )
        self._student_from_teacher = getattr(config.method, "student_from_teacher", False)
        self._weights = {role: self._extract_weights(model.detector) for role, model in ancestors.items()}
        self._restored_roles: set[str] = set()

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        restored = restore_weights(checkpoint, self._distributed)
        self._weights |= restored
        self._restored_roles = set(restored)

    def has_restored(self, stages: list[Stage]) -> bool:
        return all(role in self._restored_roles for stage in stages for role in stage.networks)

    def initialize_from(self, detector: Detector) -> None:
        """Copy `detector` into each role whose weights come from neither a checkpoint nor `model.teacher_init`."""
        for role in ROLES:
            if role not in self._restored_roles and not (role == "teacher" and self._config.model.teacher_init):
                self._weights[role] = self._extract_weights(detector)

    def initialize_missing(self, stages: list[Stage]) -> None:
        """Create the weights that `stages` still lack. Only rank 0 downloads, before anything is trained or logged."""
        for role in ROLES:
            if role not in self._weights and any(role in stage.networks for stage in stages):
                self._weights[role] = copy_weights(
                    self._distributed.run_on_rank_zero(partial(create_detector, self._config, self._model_spec, role))
                )

    def copy_teacher(self) -> Detector:
        """Return the complete teacher, with a copy of its current weights."""
        return self._batch_source.assemble_detector(self._load_network("teacher"))

    def replace_weights(self, detector: Detector) -> None:
        self._weights |= dict.fromkeys(ROLES, self._extract_weights(detector))

    def _extract_weights(self, detector: Detector) -> Weights:
        return copy_weights(self._batch_source.extract_network(detector))

    def _load_network(self, role: str) -> Detector:
        network = self._batch_source.create_network()
        network.load_state_dict(merge_lora_weights(self._weights[role]))
        return network

    def _build_network(self, role: str, is_resumed: bool) -> Detector:
        """Build the network of `role`, with earlier LoRA factors merged in and new ones added for this stage."""
        network = self._load_network(role)
        torch.manual_seed(self._config.seed)
        self._batch_source.prepare_tuning(network)
        if is_resumed:
            network.load_state_dict(self._weights[role])
        return network

    @contextmanager
    def open_stage_networks(self, stage: Stage, is_resumed: bool) -> Iterator[dict[str, Detector]]:
        """Yield new networks for `stage`, since an engine leaves hooks on its modules. Store their weights on exit."""
        copies_teacher = self._student_from_teacher and stage.networks == ROLES and not is_resumed
        networks = {
            role: self._build_network("teacher" if copies_teacher else role, is_resumed) for role in stage.networks
        }
        yield networks
        self._weights |= {role: copy_weights(network) for role, network in networks.items()}
        networks.clear()


def _have_same_backbone(first: Detector, second: Detector) -> bool:
    weights = (detector.encoder.backbone.state_dict().values() for detector in (first, second))
    return all(map(torch.equal, *weights))
