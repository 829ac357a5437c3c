"""Count a shard set's samples, audit it for leaks and shortcuts, and draw contact sheets."""

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from faceshards.grouping.audit import ShardSetAudit

MAX_LISTED_SKIPS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", help="a directory that `shard` wrote, or its URL")
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    parser.add_argument("--sheets", type=Path, metavar="DIR", help="for contact sheets (default: SHARDS/sheets)")


def run_command(args: argparse.Namespace) -> None:
    from faceshards.errors import UserError
    from faceshards.grouping.audit import audit_shard_set
    from faceshards.grouping.contact_sheets import CONTACT_SHEET_DIRECTORY, write_contact_sheets
    from faceshards.shardset import ShardSet
    from supcon_mpl.common.console import print_warning, stderr_console

    shards = ShardSet(args.shards)
    audit = audit_shard_set(shards)
    if args.json:
        print(audit.model_dump_json(indent=1))
    else:
        print_audit(audit, full=True)
    if directory := args.sheets or (None if shards.remote else Path(shards.location, CONTACT_SHEET_DIRECTORY)):
        try:
            write_contact_sheets(shards, directory)
            stderr_console.print(f"Contact sheets: {directory}")
        except OSError as error:
            print_warning(
                f"no contact sheets in {directory} ({error.strerror or error}); choose a directory with --sheets"
            )
        except UserError:
            print_warning(
                f"{directory} contains another file with a contact sheet's name; choose another directory with --sheets"
            )


def print_audit(audit: "ShardSetAudit", full: bool) -> None:
    from faceshards.store.manifest import LABEL_NAMES
    from supcon_mpl.common.console import print_table, stdout_console

    qualifiers = ""
    if audit.synthetic:
        qualifiers += ", synthetic"
    if audit.as_published:
        qualifiers += ", as published"
    total = sum(count.samples for count in audit.counts)
    stdout_console.print(
        f"{audit.location}: {total:,} faces of {audit.size} px{qualifiers} (layout: {', '.join(audit.layouts)})"
    )
    print_table(
        ["split", "domain", "label", "samples", "videos", "groups"],
        [(c.split, c.domain, LABEL_NAMES[c.label], c.samples, c.videos, c.groups) for c in audit.counts],
    )
    if full and audit.shortcuts:
        rows = [(s.trait, f"{s.auc:.2f}", s.real, s.fake) for s in audit.shortcuts]
        print_table(["label from", "AUC", "real", "fake"], rows)
    if full:
        for skip in audit.skipped[:MAX_LISTED_SKIPS]:
            stdout_console.print(f"skipped {skip.path}: {skip.reason}")
    if audit.skipped:
        reasons = Counter(skip.reason.partition(":")[0] for skip in audit.skipped)
        summary = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common(5))
        stdout_console.print(f"Skipped {len(audit.skipped):,}, all listed in skipped.json: {summary}")
    for note in audit.notes:
        stdout_console.print(f"note: {note}")
    for finding in audit.findings:
        stdout_console.print(f"{finding.kind}: {finding.detail}", style="yellow")
    kinds = {finding.kind for finding in audit.findings}
    for kind, checked in audit.checked.items():
        if kind not in kinds:
            stdout_console.print(f"No {kind} was found {checked}.")
    for unchecked in audit.unchecked:
        stdout_console.print(f"Not checked: {unchecked}.")
