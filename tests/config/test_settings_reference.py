from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel

from supcon_mpl.cli import main
from supcon_mpl.cli.settings_reference import REGENERATE_COMMAND, list_sections, regenerate_page
from supcon_mpl.config.schema import Config, MethodSettings, OstOptions
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.methods.registry import METHODS, get_method_defaults
from supcon_mpl.training.configuration import load_config

SECTIONS = [type(field.default) for field in Config.model_fields.values() if isinstance(field.default, BaseModel)]
SCHEMAS = [Config, OstOptions, *SECTIONS, *(method.Settings for method in METHODS.values())]
FIELDS = {f"{schema.__name__}.{name}": field for schema in SCHEMAS for name, field in schema.model_fields.items()}
KEYS = set(flatten_dict(Config().model_dump())).union(*map(get_method_defaults, METHODS.values()))
CUSTOM_METHOD = """
from supcon_mpl.extend import Count, MethodSettings, Rate, Share, Supervised


class Custom(Supervised):
    class Settings(MethodSettings):
        repeats: Count = 1
        weight: Rate = 0
        momentum: Share = 0.5
"""


def test_every_field_has_a_description():
    assert [name for name, field in FIELDS.items() if not field.description] == []


def test_descriptions_name_every_choice():
    choices = {
        name: get_args(field.annotation) for name, field in FIELDS.items() if get_origin(field.annotation) is Literal
    }
    choices[f"{MethodSettings.__name__}.name"] = tuple(METHODS)
    missing = [
        (name, value) for name in choices for value in choices[name] if f"`{value}`" not in FIELDS[name].description
    ]
    assert missing == []


def test_reference_lists_every_key_once():
    assert sorted(setting.key for section in list_sections() for setting in section.settings) == sorted(KEYS)


def test_settings_page_matches_the_descriptions(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "settings.md").read_text(encoding="utf-8")
    assert page == regenerate_page(page), f"docs/settings.md is out of date; run: {REGENERATE_COMMAND}"


def test_train_help_lists_every_key_without_markdown_links(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    help_text = capsys.readouterr().out
    assert [key for key in KEYS if f"\n  {key}=" not in help_text] == []
    assert "](" not in help_text


def test_custom_settings_need_no_descriptions(tmp_path, monkeypatch):
    (tmp_path / "undescribed_method.py").write_text(CUSTOM_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    settings = load_config("supervised", ["method.name=undescribed_method:Custom", "method.momentum=0.9"]).method
    assert (settings.repeats, settings.weight, settings.momentum) == (1, 0, 0.9)
