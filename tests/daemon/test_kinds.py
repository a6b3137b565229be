"""Kinds from another package: the manual's own, installed through entry points."""

import pytest

from tests.daemon.harness import Daemon, shoal
from tests.support import eventually
from tests.test_docs import blocks

ENTRY_POINTS = """
[shoal.captures]
files = my_package:Files
misnamed = my_package:Files
broken = my_package:Absent
[shoal.actions]
overwrite = my_package:Overwrite
"""
CONFIG = """
capture.inbox = { kind = "files", path = "inbox", every = "20ms" }
action.show = { kind = "overwrite", path = "out/latest", text = "{inbox} waiting" }
rule = [{ name = "full", when = "inbox > 1", action = "show" }]
"""


@pytest.fixture
def installed(tmp_path):
    """The environment in which the package is found."""
    info = tmp_path / "site/my_package-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "my_package.py").write_text("\n".join(blocks("docs/extending.md", "python")))
    return {"PYTHONPATH": str(info.parent)}


def test_the_manuals_kinds_run_and_are_known_to_the_tools(tmp_path, board_name, installed):
    for folder in "inbox", "out":
        (tmp_path / folder).mkdir()
    with Daemon(tmp_path, board_name, CONFIG, env=installed) as daemon:
        for name in "ab":
            (tmp_path / "inbox" / name).touch()
        latest = tmp_path / "out/latest"
        eventually(lambda: latest.exists() and latest.read_text() == "2 waiting")
    unit = shoal("unit", daemon.config_path, env=installed).stdout
    assert f"ReadWritePaths=-{tmp_path}/out" in unit
    helped = " ".join(shoal("help", "files", env=installed).stdout.split())
    assert helped.startswith("files capture: The number of files in a folder.")
    assert 'every: duration (>0); default: "10s" The time between counts.' in helped


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('kind = "files", path = "a", evry = 1', 'x.evry: unknown field; did you mean "every"'),
        ('kind = "file"', 'did you mean "files"'),
        ('kind = "broken"', 'x.kind: the kind "broken" cannot be loaded from my_package:Absent'),
        ('kind = "misnamed"', 'must be a subclass of Capture with tag="misnamed"'),
    ],
)
def test_a_mistake_in_or_about_an_installed_kind_is_named(tmp_path, installed, table, said):
    (tmp_path / "a.toml").write_text(f'name = "a"\ncapture.x = {{ {table} }}')
    assert said in shoal("check", tmp_path / "a.toml", env=installed).stderr
