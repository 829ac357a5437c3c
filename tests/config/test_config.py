import pytest

from supcon_mpl.common.errors import UserError
from supcon_mpl.config.yaml_files import list_bundled_files
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.plan import plan_stages


def test_supcon_mpl_recipe_matches_the_paper():
    config = load_config("supcon-mpl")
    assert (config.model.backbone, config.model.size, config.method.threshold) == ("resnet50", 64, 0.95)
    assert [(stage.name, stage.steps, stage.batch_sizes, stage.peak_lr) for stage in plan_stages(config, 8)] == [
        ("pretrain", 1000, {"labeled": 512}, 1e-4),
        ("train", 5000, {"labeled": 64, "unlabeled": 448}, 1e-4),
        ("finetune", 1000, {"labeled": 512}, 1e-4),
    ]


@pytest.mark.parametrize("recipe", list_bundled_files("recipes"))
def test_every_bundled_recipe_has_a_stage(recipe):
    config = load_config(recipe)
    assert plan_stages(config, 1) or config.probe.fit


def test_precedence_is_overrides_then_recipe_then_parent(tmp_path):
    (tmp_path / "lab.yaml").write_text("extends: supcon\nseed: 3\noptimizer: {lr: 3e-4}\nbatch.labeled: 32\nlog:\n")
    (tmp_path / "child.yaml").write_bytes("\ufeffextends: lab.yaml\r\nseed: 4\r\ntrain: {steps: 7}\r\n".encode())
    config = load_config(str(tmp_path / "child.yaml"), ["train.steps=9"])
    assert (config.method.name, config.optimizer.lr, config.batch.labeled) == ("supcon", 3e-4, 32)
    assert (config.seed, config.train.steps) == (4, 9)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("007", ["007"]),
        ("no", ["no"]),
        ("a: b #c", ["a: b #c"]),
        ("[a, 'b c']", ["a", "b c"]),
        ("x=1", ["x=1"]),
    ],
)
def test_directory_name_stays_a_string(text, expected):
    assert load_config("supcon", [f"data.labeled={text}"]).data.labeled == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.labelled=8", "did you mean 'batch.labeled'"),
        ("threshold=0.9", "did you mean 'method.threshold'"),
        ("method.threshold=95", "method.threshold: it should be less than or equal to 1"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("runtime.zero=3", "runtime.zero"),
        ("seed", "key=value"),
        ("tracking.uri=http://me:secret@localhost", "MLFLOW_TRACKING_URI"),
    ],
)
def test_invalid_setting_names_its_remedy(override, message):
    with pytest.raises(UserError, match=message) as raised:
        load_config("supcon-mpl", [override])
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: r.yaml", "extends itself"),
        ("batch: {labeled: 2}\nbatch: {unlabeled: 2}", "duplicate key 'batch'"),
        ("seed: [", "not valid YAML"),
        ("", "contains no settings"),
        ("extends: nothing", "use one of"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_invalid_recipe_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "r.yaml"))
