"""Select a run's final model: the last stage's, unless its teacher has a significantly higher validation AUC."""

from dataclasses import replace

from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import PROBE
from supcon_mpl.inference.significance import is_significantly_worse
from supcon_mpl.models.store import MODEL_FILES, RejectedModel, StoredModel, load_model
from supcon_mpl.tracking.records import invalidate_evaluations
from supcon_mpl.training.checkpoints import CHECKPOINTS
from supcon_mpl.training.context import TrainingContext
from supcon_mpl.training.plan import Stage
from supcon_mpl.training.run_directory import MODEL, TEACHER
from supcon_mpl.training.validation import can_validate


def can_select_teacher(context: TrainingContext) -> bool:
    return context.config.validation.deliver == "best-founded" and can_validate(context.data.validation)


def select_final_model(context: TrainingContext, stages: list[Stage], has_trained: bool) -> StoredModel:
    """Select the final model and save it in `model/`. `has_trained` is whether this process took any step."""
    run_directory, last_stage = context.run_directory, stages[-1].name if stages else PROBE
    existing_model, stage_model = _try_load_model(context, MODEL), _load_verified_stage_model(context, last_stage)
    if stage_model is None:
        problem = f"the model in {run_directory.get_stage_model_path(last_stage)} is missing or was modified"
        if existing_model is None or has_trained:
            raise UserError(
                f"{problem}; restore it, or remove the newest checkpoint in {run_directory.path / CHECKPOINTS} "
                "and run the same command to repeat the last steps"
            )
        print_warning(f"{problem}; {run_directory.model_path} is unchanged")
        return existing_model
    selected_model = _select_student_or_teacher(context, stages, stage_model)
    if existing_model and not has_trained:
        # Keep a previously selected teacher, even if its stage directory has since been removed.
        rejected = RejectedModel.from_settings(stage_model.settings)
        is_selected_teacher = can_select_teacher(context) and existing_model.settings.instead_of == rejected
        if is_selected_teacher or existing_model.digest == selected_model.digest:
            return existing_model
    if existing_model is None or existing_model.digest != selected_model.digest:
        invalidate_evaluations(run_directory.path, [""])
    if has_trained:
        retrained_stages = [last_stage, TEACHER] if last_stage == "train" else [last_stage]
        invalidate_evaluations(run_directory.path, [f"/after_{name}" for name in retrained_stages])
    run_directory.save_model(selected_model, run_directory.model_path)
    return selected_model


def _select_student_or_teacher(context: TrainingContext, stages: list[Stage], student: StoredModel) -> StoredModel:
    evidence, auc = student.settings.evidence, student.settings.val_auc
    if not can_select_teacher(context) or not stages or evidence is None or auc is None:
        return student
    teacher_stages = []
    if stages[-1].networks[-1] == "student":
        teacher_stages = [
            TEACHER if "student" in stage.networks else stage.name for stage in stages if "teacher" in stage.networks
        ]
    if context.config.probe.fit:
        teacher_stages.append(PROBE)
    teachers = [model for name in teacher_stages if (model := _load_verified_stage_model(context, name))]
    teacher = max(teachers, key=lambda model: model.settings.val_auc or 0, default=None)
    if teacher is None or not is_significantly_worse(auc, teacher.settings.val_auc or 0, evidence):
        return student
    settings = teacher.settings.model_copy(update={"instead_of": RejectedModel.from_settings(student.settings)})
    return replace(teacher, settings=settings)


def _load_verified_stage_model(context: TrainingContext, stage: str) -> StoredModel | None:
    """Return the model of `stage` if this run wrote it, it is unmodified, and it loads with finite weights."""
    name = f"stages/{stage}"
    if not all(context.run_directory.files.is_unmodified(f"{name}/{file}") for file in MODEL_FILES):
        return None
    model = _try_load_model(context, name)
    if model is None or model.settings.digest not in (None, model.digest):
        return None
    return model if all(tensor.isfinite().all() for tensor in model.detector.state_dict().values()) else None


def _try_load_model(context: TrainingContext, name: str) -> StoredModel | None:
    try:
        return load_model(context.run_directory.path / name)
    except UserError:
        return None
