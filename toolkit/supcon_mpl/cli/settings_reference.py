"""The reference of all settings, generated from the fields' descriptions for docs/settings.md and `train --help`.

Importing this module imports the bundled methods, and therefore torch.
"""

import argparse
import json
import re
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from supcon_mpl.config.schema import Config, MethodSettings
from supcon_mpl.methods.registry import METHODS

REGENERATE_COMMAND = "python -m supcon_mpl.cli.settings_reference docs/settings.md"
MARKER = f"<!-- The rest of this page is generated from the fields' descriptions: {REGENERATE_COMMAND} -->"
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]+)\]\(([^()#]+)[^()]*\)")


@dataclass(frozen=True)
class SettingReference:
    key: str
    default: str
    description: str

    @classmethod
    def from_field(cls, key: str, field: FieldInfo) -> "SettingReference":
        """Describe `field`, with its default written as in a `key=value` override."""
        default = field.get_default(call_default_factory=True)
        return cls(key, default if isinstance(default, str) else json.dumps(default), field.description or "")


@dataclass(frozen=True)
class SectionReference:
    name: str
    description: str
    settings: list[SettingReference]


def list_sections() -> list[SectionReference]:
    """List the top-level settings as one section, and then each section of `Config`."""
    general = SectionReference("General", "Keys outside any section.", [])
    sections = [general]
    for name, field in Config.model_fields.items():
        if not isinstance(field.default, BaseModel):
            general.settings.append(SettingReference.from_field(name, field))
            continue
        settings = _list_settings(name, type(field.default))
        if isinstance(field.default, MethodSettings):
            settings += _iterate_method_settings(common_settings=settings.copy())
        sections.append(SectionReference(name, field.description or "", settings))
    return sections


def _list_settings(section_name: str, schema: type[BaseModel]) -> list[SettingReference]:
    return [SettingReference.from_field(f"{section_name}.{name}", field) for name, field in schema.model_fields.items()]


def _iterate_method_settings(common_settings: list[SettingReference]) -> Iterator[SettingReference]:
    """Yield each setting of the bundled methods once, with the names of the methods that have it."""
    method_names: dict[SettingReference, list[str]] = defaultdict(list)
    for name, method in METHODS.items():
        for setting in _list_settings("method", method.Settings):
            if setting not in common_settings:
                method_names[setting].append(f"`{name}`")
    for setting, names in method_names.items():
        yield replace(setting, description=f"For {', '.join(names)}. {setting.description}")


def format_markdown() -> str:
    lines = []
    for section in list_sections():
        lines += [f"## {section.name}", "", section.description, "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{setting.key}` | `{setting.default}` | {setting.description} |" for setting in section.settings]
        lines.append("")
    return "\n".join(lines)


def format_help() -> str:
    """Format the settings as plain text, wrapped to the terminal's width."""
    width = max(40, shutil.get_terminal_size().columns - 2)

    def wrap_description(markdown: str, indent: str) -> str:
        text = _MARKDOWN_LINK.sub(r"\1 (docs/\2)", markdown)
        return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)

    lines = ["settings, as key=default (RECIPE overrides these defaults):"]
    for section in list_sections():
        lines += ["", wrap_description(f"{section.name}: {section.description}", "")]
        for setting in section.settings:
            lines += [f"  {setting.key}={setting.default}", wrap_description(setting.description, " " * 6)]
    return "\n".join([*lines, ""])


def regenerate_page(page: str) -> str:
    """Return the Markdown text `page` with everything after `MARKER` regenerated."""
    introduction, marker, _ = page.partition(MARKER)
    if not marker:
        raise ValueError(f"the page has no marker; add this line where the tables begin: {MARKER}")
    return f"{introduction}{MARKER}\n\n{format_markdown()}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Regenerate the tables of settings in a Markdown page.")
    parser.add_argument("page", type=Path, help="the path of docs/settings.md")
    path = parser.parse_args().page
    path.write_text(regenerate_page(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
