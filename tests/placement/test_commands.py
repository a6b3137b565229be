import csv
import json

import pytest
from click.testing import CliRunner

from shoal import ShoalError
from shoald.cli import cli

TRACE = "time,kind,duration,affinity\n0,a,4,x\n1,b,2.5,y\n9,a,1,y\n"
SMALL = ["--workers", "10", "--tasks", "60"]


@pytest.fixture
def shoal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(cli, args, catch_exceptions=False).stdout


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (TRACE, []),
        ("\ufeffTime;Kind;Duration;Affinity\r\n9;a;1;y\r\n0;a;4;x\r\n\r\n1;b;2,5;y", []),
        ("Arrival,duration,affinity,time\n0,4,x,70\n1,2.5,y,80\n9,1,y,90\n", []),
        (TRACE.replace("x", "1.1").replace(",y", ",1.10"), []),
        ("time,duration,affinity\n0,4s,x\n1,2500ms,y\n9,1s,y\n", []),
        (
            "at,in,out,model\n2024-05-01 10:00:00,20,2,x\n2024-05-01 10:00:01,5,2,y\n"
            "2024-05-01 10:00:09,0,1,y\n",
            ["--duration-column=in*0.1", "--duration-column=out", "--affinity-column=model"],
        ),
    ],
    ids=["plain", "spreadsheet", "arrival", "labels", "units", "mapped"],
)
def test_a_trace_gives_the_same_result_however_it_is_saved(shoal, tmp_path, text, options):
    (tmp_path / "t.csv").write_bytes(text.encode())
    args = ["t.csv", "--workers=1", "--switch=1", "--dispatch=fifo", "--json", *options]
    (row,) = json.loads(shoal("simulate", *args))
    assert (row["mean_latency"], row["makespan"]) == pytest.approx(((5 + 7.5 + 1) / 3, 10))


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("10,a,-1,x", "duration must be a finite number"),
        ("10,a,,x", "duration has no value"),
        ("10,a,long,x", "'long'"),
        ("soon,a,1,x", "'soon'"),
    ],
)
def test_a_bad_row_is_left_out_with_one_warning_that_gives_its_place(tmp_path, line, why):
    (tmp_path / "t.csv").write_text(TRACE + line)
    ran = CliRunner().invoke(cli, ["simulate", str(tmp_path / "t.csv"), "--dispatch=fifo"])
    fault, total = ran.stderr.splitlines()
    assert "t.csv:5: " in fault
    assert why in fault
    assert "on 1 of the lines" in total
    assert ran.stdout.startswith("tasks: 3;")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (
            "time,secs\n0,1\n",
            r"no column 'duration'; name one with --duration-column \(it has secs",
        ),
        ("time,duration\n0,-1\n", "has no rows that can be used"),
    ],
    ids=["column", "rows"],
)
def test_a_trace_that_cannot_be_used_is_refused(shoal, tmp_path, text, why):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ShoalError, match=why):
        shoal("simulate", "t.csv")


def test_a_plan_is_set_beside_heft_and_the_lower_bound(shoal, tmp_path):
    steps = {name: {"kind": "k", "seconds": 2} for name in "abc"}
    (tmp_path / "p.json").write_text(json.dumps({"steps": steps}))
    _, header, fifo, *_ = shoal("simulate", "p.json", "--workers", "2").splitlines()
    assert header.split()[:5] == ["dispatch", "makespan", "HEFT", "lower", "bound"]
    assert fifo.split()[:7] == ["fifo", "4.0", "s", "4.0", "s", "3.0", "s"]


def test_a_row_is_printed_and_saved_before_the_next_policy_runs(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("shoal.placement._simulator.SimulatedSwarm", interrupt)
    ran = CliRunner().invoke(cli, ["simulate", *SMALL, "--csv", str(tmp_path / "runs.csv")])
    assert ran.exit_code
    assert ran.stdout.split("\n")[3].startswith("scored")
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 3


def test_a_sweep_appends_whole_runs_and_resumes_and_plots(shoal, tmp_path):
    def saved():
        with (tmp_path / "sweep.csv").open() as file:
            return list(csv.DictReader(file))

    args = ["sweep", *SMALL, "--vary", "radius=50,110", "--seeds=2", "--dispatch=fifo,swarm"]
    table = shoal(*args, "--plot", "sweep.svg")
    assert [(r["dispatch"], r["radius"], r["seed"]) for r in saved()] == [
        *(("fifo", "", seed) for seed in "01"),
        *(("swarm", radius, seed) for radius in ("50", "110") for seed in "01"),
    ]
    (alone,) = json.loads(shoal("simulate", *SMALL, "--seed=1", "--dispatch=swarm", "--json"))
    assert float(saved()[-1]["mean_latency"]) == alone["mean_latency"]
    assert "mean latency" in (tmp_path / "sweep.svg").read_text()

    (tmp_path / "sweep.csv").write_bytes((tmp_path / "sweep.csv").read_bytes()[:-60])
    assert shoal(*args, "--resume") == table
    assert len(saved()) == 7  # the line that was cut short was run again
    assert shoal(*args) == table
    assert len(saved()) == 13


def test_simulate_adds_to_a_sweeps_csv_and_a_sweep_of_nothing_plots_the_policies(shoal, tmp_path):
    shoal("simulate", *SMALL, "--dispatch=fifo", "--csv=sweep.csv")
    shoal("sweep", *SMALL, "--dispatch=fifo,scored", "--seeds=1", "--resume", "--plot=a.svg")
    with (tmp_path / "sweep.csv").open() as file:
        assert [row["dispatch"] for row in csv.DictReader(file)] == ["fifo", "scored"]
    assert "scored" in (tmp_path / "a.svg").read_text()


def test_a_csv_of_format_1_keeps_its_runs_and_gains_new_ones(shoal, tmp_path):
    def saved():
        with (tmp_path / "sweep.csv").open() as file:
            return list(csv.DictReader(file))

    args = ["sweep", *SMALL, "--dispatch=fifo", "--seeds=1", "--resume"]
    shoal(*args)
    old = saved()[0] | {"format": "1"}
    with (tmp_path / "sweep.csv").open("w") as file:
        columns = [name for name in old if name not in ("affinity_wait", "affinity_reach")]
        csv.writer(file).writerows([columns, [old[name] for name in columns]])
    shoal(*args)
    assert saved() == [old, old | {"format": "2"}]


def test_a_sweep_writes_no_formula_and_leaves_a_foreign_file_alone(shoal, tmp_path):
    (tmp_path / "=1+1.csv").write_text(TRACE)
    shoal("sweep", "=1+1.csv", "--dispatch=fifo", "--seeds=1")
    assert ",'=1+1.csv," in (tmp_path / "sweep.csv").read_text()
    with pytest.raises(ShoalError, match="name a new file"):
        shoal("sweep", *SMALL, "--csv", "=1+1.csv")
    assert (tmp_path / "=1+1.csv").read_text() == TRACE


@pytest.mark.parametrize(
    ("args", "why"),
    [
        (["--vary", "crowdng=1"], 'did you mean "crowding"'),
        (["--vary", "workers=1,x"], "--vary workers: 'x' is not a valid integer"),
        (["--vary", "radius=1,-5"], "radius must be from"),
        (["--vary", "radius=1", "--plot", "a.txt"], "must end in"),
        (["--dispatch", "lifo"], "no dispatch policy is called 'lifo'"),
        (["--kind-column", "a"], "is for a trace"),
        (["--seeds", "9999"], "the most is 10,000"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_begins(shoal, tmp_path, args, why):
    with pytest.raises(ShoalError, match=why):
        shoal("sweep", *args)
    assert list(tmp_path.iterdir()) == []
