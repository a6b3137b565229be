"""`shoal check`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from shoald.cli._options import json_option, load_to_evaluate, print_json, printable


@click.command()
@click.argument("config_path", metavar="CONFIG", required=False, type=click.Path(path_type=Path))
@click.option("--schema", "show_schema", is_flag=True, help="Print a config's JSON schema instead.")
@json_option
def check(config_path: Path | None, show_schema: bool, as_json: bool) -> None:
    """Check CONFIG, explain its rules, and run its tests.

    For each rule it prints the score, whether the rule acts at once or what it needs from the
    model, and the limits that can hold it. It warns of a rule that can hardly or never act. That
    includes one that reads a key that the `host` capture does not write or a group that a `pattern`
    lacks, or that looks for text in a line that has become a table.

    The exit status is 2 if the file is refused, and 1 if one of its tests fails.
    """
    from shoald.config import odd_spaces, schema

    if show_schema:
        click.echo(json.dumps(schema(), indent=2))
        return
    if config_path is None:
        raise click.UsageError("Missing argument 'CONFIG'.")

    from shoal.board.segment import stand_ins
    from shoald import preflight
    from shoald.backtest.check_report import review
    from shoald.pipeline import Pipeline

    with stand_ins():  # An app's file is run.
        config = load_to_evaluate(config_path)
    pipeline = Pipeline.compile(config)
    processes = list(pipeline.processes)
    # The config's modules are imported, and may print.
    with redirect_stdout(sys.stderr), preflight.trial_imports(config.name):
        found = review(pipeline)
        warnings = [f"warning: {lack}" for lack in preflight.warnings(pipeline)]
    if config_path.is_file():  # a pipe cannot be read twice
        text = config_path.read_text("utf-8-sig")
        warnings += [f"warning: {why}" for why in odd_spaces.warnings(text)]
    lines = [config.hide(line) for line in (*found.lines, *warnings)]
    if as_json:
        summary = {"name": config.name, "processes": processes}
        print_json(summary | {"report": lines, "passed": not found.failed})
    else:
        lines.insert(0, f"{config.name} runs: {', '.join(processes) or 'nothing'}")
        lines.append(f"{config_path}: {'a test failed' if found.failed else 'ok'}")
        click.echo("\n".join(map(printable, lines)))
    sys.exit(found.failed)
