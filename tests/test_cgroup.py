"""Against directories laid out as the kernel lays out each version of control groups."""

import os

import pytest

from shoal import cgroup
from shoal.swarm import Swarm, _arguments, pairs
from shoal.tasks.worker_info import machine_resources
from shoald.kinds.capture import host

MIB = 1 << 20
CONTAINERS = {
    "version 2": {
        "self": "0::/\n",
        "cgroup.controllers": "cpu memory",
        "cpu.max": "150000 100000",
        "cpu.stat": "usage_usec 3000000\nuser_usec 1\n",
        "memory.max": 100 * MIB,
        "memory.current": 90 * MIB,
        "memory.stat": f"active_file 1\ninactive_file {15 * MIB}\n",
    },
    "version 1": {
        "self": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n",
        "cpu/cpu.cfs_quota_us": 150000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpuacct/cpuacct.usage": 3 * 10**9,
        "memory/memory.limit_in_bytes": 100 * MIB,
        "memory/memory.usage_in_bytes": 90 * MIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {15 * MIB}\n",
    },
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))

    def lay_out(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return lay_out


@pytest.mark.parametrize("version", CONTAINERS)
def test_a_containers_limits_hold_for_workers_and_the_host_capture(lay_out, version):
    lay_out(CONTAINERS[version])
    assert machine_resources() == {"cpu": 1.5, "memory": 100 * MIB}
    assert cgroup.container_cpu() == (1.5, 3.0)
    rates = host._Rates()
    host._container(rates)
    expected = {
        "cpu.count": 1.5,
        "cpu.percent": 0,
        "memory.percent": 75,
        "memory.available": 25 * MIB,
    }
    assert host._container(rates) == expected


def test_a_containers_memory_limit_holds_for_pairs_and_swarms(lay_out, monkeypatch):
    lay_out(next(iter(CONTAINERS.values())))
    monkeypatch.setattr(_arguments, "_memory_limit", _arguments._memory_limit.__wrapped__)
    with pytest.raises(ValueError, match="more than the available memory"):
        pairs([[0, 0]] * 3000, 1)
    with pytest.raises(ValueError, match=r"0\.1 GiB is available"):
        Swarm(2_000_000)


def test_a_services_limits_hold_for_its_workers_but_are_not_the_hosts(lay_out):
    lay_out(
        {
            "self": "0::/a.slice/b.service",
            "cgroup.controllers": "",
            "cpu.stat": "usage_usec 1",
            "cpuset.cpus.effective": "0-3,4,5-7",
            "a.slice/memory.max": 50 * MIB,
            "a.slice/b.service/memory.max": "max",
            "a.slice/b.service/cpu.max": "max 100000",
        }
    )
    assert machine_resources() == {"cpu": 8, "memory": 50 * MIB}
    assert host._container(host._Rates()) == {}
