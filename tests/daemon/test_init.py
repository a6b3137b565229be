import tomllib
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from shoald.cli import cli
from tests.daemon.harness import shoal


def test_the_config_of_this_machine_passes_check_and_replaces_nothing(tmp_path):
    assert shoal("init", cwd=tmp_path).returncode == 0
    checked = shoal("check", "app.toml", cwd=tmp_path)
    assert checked.returncode == 0
    assert "passed" in checked.stdout and "warning" not in checked.stdout

    (tmp_path / "app.toml").write_text("mine")
    again = shoal("init", cwd=tmp_path)
    assert (again.returncode, again.stderr) == (2, "shoal: app.toml: File exists\n")
    assert (tmp_path / "app.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("host", "name"), [("Web_1.example.org", "web-1"), ("東京", "box"), ("a" * 64, "a" * 32)]
)
def test_disks_sensors_and_the_journal_are_watched_where_there_are_any(
    host, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    disks = [
        ("/dev/a", "/", "rw"),
        ("/dev/a", "/the-root-again", "rw"),
        ("/dev/b", '/my "{data}" \\ 💾', "rw,noatime"),
        ("/dev/c", "/snap", "ro"),
        ("/dev/d", "/${HOME}", "rw"),
        ("/dev/g", "/etc/hosts", "rw"),
        ("/dev/e", "/x-y", "rw"),
        ("/dev/f", "/x__y", "rw"),  # would share the key of the one before
    ]
    partitions = [SimpleNamespace(device=d, mountpoint=m, opts=o) for d, m, o in disks]
    monkeypatch.setattr(psutil, "disk_partitions", lambda: partitions)
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: {"cpu": ["a sensor"]})
    monkeypatch.setattr("shoald.kinds.capture.journal.can_read_journal", lambda: True)
    monkeypatch.setattr("socket.gethostname", lambda: host)

    with monkeypatch.context() as folders:
        folders.setattr("os.path.isdir", lambda path: path != "/etc/hosts")
        assert CliRunner().invoke(cli, ["init"]).exit_code == 0
    config = tomllib.loads((tmp_path / "app.toml").read_text("utf-8"))
    assert config["name"] == name
    assert config["capture"]["host"]["mounts"] == ["/x__y", '/my "{data}" \\ 💾']
    assert {"too-hot", "new-error"} <= {rule["name"] for rule in config["rule"]}
    assert CliRunner().invoke(cli, ["check", "app.toml"]).exit_code == 0
