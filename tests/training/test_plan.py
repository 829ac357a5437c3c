import pytest

from supcon_mpl.common.errors import UserError
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.health_monitor import HealthMonitor
from supcon_mpl.training.plan import convert_to_global_batches, plan_stages


def plan_main_stage(*overrides, world_size=1):
    return plan_stages(convert_to_global_batches(load_config("supcon-mpl", overrides), world_size), world_size)[1]


@pytest.mark.parametrize(("scaling", "lr"), [("none", 1e-4), ("sqrt", 2e-4), ("linear", 4e-4)])
def test_batches_per_rank_scale_the_learning_rate(scaling, lr):
    stage = plan_main_stage("batch.per_rank=true", f"optimizer.lr_scaling={scaling}", world_size=4)
    assert stage.batch_sizes == {"labeled": 256, "unlabeled": 1792}
    assert stage.compute_lr(0) == pytest.approx(lr)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_learning_rate_follows_warmup_then_schedule(schedule, rates):
    stage = plan_main_stage("train.lr=1", "train.steps=5", "optimizer.warmup=2", f"optimizer.schedule={schedule}")
    assert [stage.compute_lr(step) for step in range(5)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("world_size", "accumulation", "message"),
    [
        (3, 1, r"batch.labeled \(global size 64\) is not divisible by 3 .* 63 or 66$"),
        (64, 1, "BatchNorm.* 128$"),
        (4, 3, "3 micro-batches.* 60 or 72$"),
    ],
)
def test_invalid_batch_size_error_names_the_nearest_valid_sizes(world_size, accumulation, message):
    with pytest.raises(UserError, match=message):
        plan_main_stage(f"batch.accumulation={accumulation}", world_size=world_size)


def test_persistent_single_class_pseudo_labels_warn_once():
    monitor, single_class_metrics = HealthMonitor(1000), {"skipped": 0, "accepted": 0.5, "pseudo_fake_share": 1.0}
    warnings_by_call = [list(monitor.check_metrics(single_class_metrics, 20)) for _ in range(5)]
    assert [len(warnings) for warnings in warnings_by_call] == [0, 0, 1, 0, 0]
    assert "'fake'" in warnings_by_call[2][0]


@pytest.mark.parametrize(
    ("recipe", "overrides", "size"),
    [
        ("supervised", [], 512),
        ("supervised", ["batch.labeled=32"], 32),
        ("supcon-mpl-cpu", ["method.name=supcon", "batch.labeled=32"], 32),
        ("supervised", ["batch.labeled=8", "batch.unlabeled=24"], 32),
    ],
)
def test_method_without_unlabeled_data_uses_the_requested_batch_size(recipe, overrides, size):
    assert {stage.batch_sizes["labeled"] for stage in plan_stages(load_config(recipe, overrides), 1)} == {size}


@pytest.mark.parametrize("recipe", ["supcon-mpl-cpu", "demo"])
def test_short_recipes_start_the_student_from_the_teacher(recipe):
    assert load_config(recipe).method.student_from_teacher
