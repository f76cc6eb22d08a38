"""gpuguard check"""

import json
import sys
from enum import StrEnum
from typing import Annotated

import typer
import yaml
from rich.console import Console

from cli import common, findings, judging, manifests, rules
from policy.rules.verdicts import printable


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"
    SARIF = "sarif"


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Manifests, Helm values or directories. `-` or none: standard input."),
    ] = None,
    old: Annotated[
        str | None, typer.Option(metavar="FILE", help="The objects as they are now, to judge the change itself.")
    ] = None,
    output: Annotated[Format, typer.Option("--output", "-o", help="How to print the findings.")] = Format.TEXT,
    config: rules.Config = None,
    rule: rules.Overrides = None,
) -> None:
    """Judge manifests or Helm values by the admission rules, with no cluster.

    Exits with 0 if they would be allowed, 1 if denied, and 2 if some input is unreadable.
    """
    if not files and sys.stdin.isatty():
        common.fail("name a file to check, or pipe manifests in", 2)
    names = list(dict.fromkeys(file for name in files or [manifests.STDIN] for file in manifests.files(name)))
    if [*names, old, config].count(manifests.STDIN) > 1:
        common.fail("standard input can be read only once; name a file for the rest", 2)
    settings = rules.settings_from(config, rule)
    try:
        before = None if old is None else [each for file in manifests.files(old) for each in manifests.read(file)]
    except manifests.Unreadable as error:
        common.fail(str(error), 2)

    documents, errors = [], []
    for name in names:
        try:
            documents += manifests.read(name)
        except manifests.Unreadable as error:
            errors.append(error)
            typer.echo(f"error: {printable(str(error))}", err=True)
    outcome = judging.judge(documents, before, settings)
    outcome.errors = errors
    _show(outcome, output)
    raise typer.Exit(outcome.exit_code)


def _show(outcome: judging.Outcome, output: Format) -> None:
    if output == Format.TEXT:
        console = Console(soft_wrap=True)
        for line in findings.as_text(outcome):
            console.print(line)
    elif output == Format.YAML:
        typer.echo(yaml.safe_dump(findings.as_data(outcome), sort_keys=False), nl=False)
    else:
        typer.echo(json.dumps((findings.as_data if output == Format.JSON else findings.as_sarif)(outcome), indent=2))
