"""The manual's snippets run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from shoald.cli import cli
from shoald.config import load
from tests.board.processes import unshare

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    page.relative_to(ROOT)
    for pattern in ("README.md", "docs/*.md", "examples/**/*.md", "cext/**/*.md", "runtime/**/*.md")
    for page in ROOT.glob(pattern)
)


def blocks(page, language):
    """A block that is fenced with `no-run` after its language is left out."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=str)


def run_apart(command, folder):
    """With a /dev/shm of its own, since the pages use everyday names for their boards."""
    private = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
    result = subprocess.run(
        [
            *unshare("--mount", "--pid", "--kill-child", "--mount-proc"),
            "sh",
            "-c",
            private,
            "sh",
            *command,
        ],
        cwd=folder,
        env=os.environ
        | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "XDG_STATE_HOME": folder},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pages_with("python")
def test_python_snippets_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run_apart([sys.executable, "page.py"], tmp_path)


@pages_with("toml")
def test_config_snippets_load(page, tmp_path, monkeypatch):
    """A snippet may use an action that an earlier one on its page defines."""
    actions = {}
    for block in blocks(page, "toml"):
        own = tomllib.loads(block).get("action", {})
        actions |= {m[1]: m[0] for m in re.finditer(r"^\[action\.(\w+)\]\n(\w.*\n)*", block, re.M)}
        text = block + "".join(table for name, table in actions.items() if name not in own)
        for variable in re.findall(r"\$\{(\w+)\}", text):
            monkeypatch.setenv(variable, os.environ.get(variable, "long-secret"))
        name = "" if "name" in tomllib.loads(block) else 'name = "page"\n'
        (tmp_path / "app.toml").write_text(name + text)
        load(tmp_path / "app.toml")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", (ROOT / page).read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    script = "\n".join(blocks("docs/tutorial.md", "sh"))
    assert "The oven is at 280 degrees" in run_apart(["bash", "-e", "-c", script], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_commands_and_options_that_a_page_shows_exist(page):
    shown = re.findall(r"(?:^|`|\$ )shoal ([a-z][^`#|\n]*)", (ROOT / page).read_text(), re.M)
    for line in shown:
        context = click.Context(cli)
        name, *words = re.split(r"[\s\[\]=]+", line)
        commands = [cli.get_command(context, name)]
        commands += getattr(commands[0], "commands", {}).values()
        known = {o for c in commands for p in c.get_params(context) for o in p.opts}
        assert {word for word in words if word.startswith("--")} <= known, line
