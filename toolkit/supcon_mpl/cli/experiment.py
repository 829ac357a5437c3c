"""Train and compare the runs of a protocol. The same command resumes one that was stopped."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from supcon_mpl import api
from supcon_mpl.cli.compare import add_gallery_argument

if TYPE_CHECKING:
    from supcon_mpl.experiments.protocol import ExperimentProtocol
    from supcon_mpl.reports.comparison import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("protocol", metavar="PROTOCOL", help="a bundled one, such as leave-one-out, or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as shards.ffpp=SHARDS or seeds=[0,1]")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs, tables and report")
    parser.add_argument("--dry-run", action="store_true", help="check the shards and list the runs; train nothing")
    add_gallery_argument(parser)
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.config.yaml_files import parse_overrides
    from supcon_mpl.experiments.protocol import load_protocol

    if args.dry_run:
        list_runs(load_protocol(args.protocol, args.overrides), args.out, args.json)
    elif comparison := api.experiment(args.protocol, args.out, parse_overrides(args.overrides), args.gallery):
        print_results(comparison, args.out, args.json)


def print_results(comparison: "Comparison", output_directory: Path, as_json: bool) -> None:
    from supcon_mpl.common.console import print_titled_table, stdout_console
    from supcon_mpl.reports import report
    from supcon_mpl.reports.result_tables import build_summary_tables, format_caption, list_caveats
    from supcon_mpl.tracking.store import format_ui_hint
    from supcon_mpl.tracking.uploader import read_state

    if as_json:
        print(json.dumps(report.serialize_comparison(comparison), indent=1))
        return
    stdout_console.print(f"\n{format_caption(comparison)}\n")
    for table in build_summary_tables(comparison):
        print_titled_table(table)
    for caveat in list_caveats(comparison):
        stdout_console.print(caveat)
    if uri := read_state(output_directory).uri:
        stdout_console.print(f"Plots:  {format_ui_hint(uri)}")
    stdout_console.print(f"Report: {output_directory / report.REPORT_FILE}, with the tables in the same directory")


def list_runs(protocol: "ExperimentProtocol", output_directory: Path, as_json: bool) -> None:
    from supcon_mpl.common.console import print_table, stderr_console
    from supcon_mpl.config.schema import STAGES
    from supcon_mpl.experiments.checks import find_missing_roles, open_checked_sets
    from supcon_mpl.experiments.experiment import is_trained
    from supcon_mpl.experiments.run_specs import plan_runs

    run_specs, missing_roles = plan_runs(protocol, output_directory.resolve()), find_missing_roles(protocol)
    if not missing_roles:
        open_checked_sets(protocol, run_specs, ranks=1)
    rows = [
        {
            "run": run_spec.name,
            "backbone": run_spec.config.model.backbone,
            "steps": sum(getattr(run_spec.config, stage).steps for stage in STAGES),
            "tests": ", ".join(run_spec.tests),
            "state": "trained" if is_trained(run_spec) else "started" if run_spec.directory.exists() else "to do",
        }
        for run_spec in run_specs
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    stderr_console.print(f"{len(rows):,} runs. {protocol.description}")
    if missing_roles:
        stderr_console.print(f"To start them, add {' '.join(f'shards.{role}=SHARDS' for role in missing_roles)}")
