"""The report's figures, and its forms."""

import io
import json
import logging
import time

import pytest
import torch
from support import device_traffic, python, rand, routes, script

import autoshim
from autoshim.cli import main
from autoshim.reporting.report import Row, Site, Storage

TO_CPU = '[[rule]]\nop = ["exp", "tanh_backward"]\nroute = "cpu"\nreason = "[bold]<b>caf\\u00e9 \\u4e16</b>[/oops]"'


@pytest.fixture
def report():
    sites = tuple(Site("train.py", line, 1, 0.25, 1000, 1000) for line in (3, 4))
    row = Row(
        "aten::exp", "cpu", "[bold]<b>caf\u00e9 \u4e16</b>[/oops]", 2, 0.5, 2000, 2000, sites, 0.1, "a.toml, rule 1"
    )
    return autoshim.Report([row], wall_seconds=2.0, device_calls=7, backends=["torch_directml"], policies=["a.toml"])


def test_a_row_has_the_calls_the_bytes_and_the_users_lines(enable, device, tmp_path):
    enable(TO_CPU)
    x = rand(250).to(device)
    with autoshim.profile() as profile:
        x.exp()
        x.exp_()
    profile.report.save(tmp_path / "report.json")
    assert autoshim.Report.load(tmp_path / "report.json").to_dict() == profile.report.to_dict()
    (row,) = profile.report.to_dict()["rows"]
    assert (row["op"], row["route"], row["calls"]) == ("aten::exp", "cpu", 2)
    assert row["bytes_to_host"] == row["bytes_to_device"] == 2000
    first, second = sorted(site["line"] for site in row["sites"])
    assert second == first + 1
    assert {site["file"] for site in row["sites"]} == {__file__}


def test_a_backward_op_is_billed_to_the_line_that_ran_backward(enable, device):
    enable(TO_CPU)
    loss = rand(3).to(device).requires_grad_().tanh().sum()
    with autoshim.profile() as profile:
        loss.backward()
    assert [site.file for site in profile.report.rows[0].sites] == [__file__]


def test_a_profile_counts_its_region_alone(enable, device):
    enable(TO_CPU)
    x, before = rand(3).to(device).exp(), autoshim.report().cpu_calls
    with autoshim.profile() as outer:
        x.exp()
        with autoshim.profile() as inner:
            x.exp()
    x.exp()
    assert (inner.report.cpu_calls, outer.report.cpu_calls, autoshim.report().cpu_calls - before) == (1, 2, 3)


def test_a_budget_fails_a_step_that_leaves_the_device(enable, device):
    enable(TO_CPU)
    x = rand(3).to(device)
    with autoshim.profile(max_cpu_calls=0):
        x.sin()
    with pytest.raises(autoshim.BudgetError, match=r"(?s)12 bytes.*exp"), autoshim.profile(max_bytes_to_host=8):
        x.exp()


def test_strict_stops_at_the_first_trip_to_the_cpu(enable, device):
    enable(TO_CPU, strict=True)
    x = rand(3).to(device)
    x.lerp_(x.sin(), 0.5)
    with autoshim.profile() as profile, pytest.raises(autoshim.StrictError, match=r"aten::exp\(self=float32\[3\]\)"):
        x.exp()
    assert profile.report.bytes_to_host == 0


def test_each_rule_logs_once(enable, device, caplog):
    enable(TO_CPU)
    with caplog.at_level(logging.INFO, "autoshim"):
        rand(3).to(device).exp().exp_().exp()
    assert [record.getMessage().split(":")[2] for record in caplog.records] == ["exp"]


def test_a_reroute_is_a_range_in_torchs_profiler(enable, device):
    enable(TO_CPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        rand(3).to(device).exp()
    assert "autoshim::cpu aten::exp" in {event.name for event in profiler.events()}


def test_waiting_for_the_device_is_not_billed_to_the_op(enable, device, monkeypatch, backend):
    enable(TO_CPU)
    x = rand(3).to(device)
    monkeypatch.setattr(type(backend), "synchronize", lambda self, device: time.sleep(0.05) or True)
    with autoshim.profile() as profile:
        x.exp()
    (row,) = profile.report.rows
    assert row.waited_seconds >= 0.05
    assert row.seconds + row.waited_seconds <= profile.report.wall_seconds


@pytest.mark.parametrize("full", [True, False])
def test_users_text_stays_text_even_on_a_cp1252_console(report, tmp_path, full):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    report.print(file=console, full=full)
    assert "[bold]<b>caf\u00e9 \\u4e16</b>[/oops]" in console.buffer.getvalue().decode("cp1252")
    report.save(tmp_path / "report.html")
    for page in ((tmp_path / "report.html").read_text(encoding="utf-8"), report._repr_html_()):
        assert "&lt;b&gt;caf\u00e9" in page
        assert "<b>" not in page
        assert "http" not in page


def summary(report):
    report.print(file=(stream := io.StringIO()), full=False)
    return stream.getvalue().splitlines()


def test_the_summary_is_one_line_if_everything_stayed_on_the_device(enable, device):
    enable('[[rule]]\nop = "lerp"\nroute = "rewrite"')
    x = rand(3).to(device)
    with autoshim.profile() as profile:
        x.lerp(x, 0.5)
    verdict = "autoshim: Everything stayed on the device. 1 call got a workaround, which needs no action."
    profile.report.adapters = ()  # The process remembers one that an earlier test presented as CUDA.
    assert summary(profile.report) == [verdict]
    profile.report.adapters = ("Radeon",)
    assert summary(profile.report) == [f"{verdict} Device: Radeon."]
    profile.report.storage = (Storage("bfloat16", "float32", 2 * 10**9), Storage("uint16", "host", 8))
    (line,) = summary(profile.report)
    assert "2 GB more memory" in line and "uint16" not in line


def test_the_summary_has_only_what_left_the_device_with_its_line_its_rule_and_what_to_do(enable, device):
    enable(
        """rule = [
            { op = "lerp", route = "rewrite" },
            { op = ["exp", "sin", "cos", "tan", "log"], route = "cpu", reason = "Mine.", remedy = "Do less." },
        ]"""
    )
    x = rand(3).to(device)
    with autoshim.profile() as profile:
        x.lerp(x, 0.5), x.exp(), x.sin(), x.cos(), x.tan(), x.log()
    verdict, _, *ops, rest, why, advice, _, hint = summary(profile.report)
    assert verdict.startswith("autoshim: 5 calls ran on the CPU")
    assert len(ops) == 3 and all("test_report.py:" in line and "lerp" not in line for line in ops)
    assert rest.startswith("  and 2 more ops: 2 calls") and rest.endswith("48 B copied")
    assert why.startswith("    Why: Mine. (") and why.endswith("policy0.toml, rule 2)")
    assert (advice, "--full-report" in hint) == ("    To do: Do less.", True)


@pytest.mark.directml
@pytest.mark.without_float64
def test_the_advice_for_float64_can_be_pasted_into_a_policy(enable, device):
    def cost():
        with autoshim.profile() as profile:
            rand(3).to(device).double().exp()
        return profile.report

    enable()
    enable("\n".join(summary(cost())).partition("autoshim.toml:")[2].partition("\n\n")[0])
    assert cost().rows and not cost().cpu_calls


@pytest.mark.parametrize(("seconds", "is_negligible"), [(0.001, True), (0.5, False)])
def test_the_verdict_says_whether_the_cpus_time_matters(seconds, is_negligible):
    report = autoshim.Report([Row("aten::exp", "cpu", "", 1, seconds, 4, 4, ())], wall_seconds=1.0)
    assert ("too little" in summary(report)[0]) == is_negligible


@pytest.mark.parametrize("full", [False, True])
def test_at_exit_an_op_that_stayed_on_the_device_is_listed_only_on_request(full, tmp_path, backend):
    script(tmp_path, '[[rule]]\nop = "lerp"\nroute = "rewrite"', "autoshim.toml")
    source = f"""
        import torch, autoshim
        from autoshim.backends import discovery
        device = discovery.load({backend.name!r}).device()
        autoshim.enable(devices=[device], report="cost.json", full_report={full})
        x = torch.ones(2).to(device)
        x.lerp(x, 0.5)
    """
    done = python(script(tmp_path, source), cwd=tmp_path)
    assert "Everything stayed on the device" in done.stderr
    assert ("lerp" in done.stderr) == full
    assert [row.op for row in autoshim.Report.load(tmp_path / "cost.json").rows] == ["aten::lerp.Scalar"]


def test_a_saved_report_opens_whole(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert autoshim.Report.load(tmp_path / "report.json").to_dict() == report.to_dict()


def test_the_command_groups_by_line_and_shows_what_changed(report, tmp_path, capsys):
    before, after = str(tmp_path / "before.json"), str(tmp_path / "after.json")
    report.save(before)
    (report + report).save(after)
    assert main(["report", before, "--by", "line"]) == 0
    assert capsys.readouterr().out.count("exp (cpu)") == 2
    assert main(["report", before, after]) == 0
    assert "2 kB -> 4 kB" in capsys.readouterr().out


def test_the_terminal_gets_the_top_rows_of_a_huge_report_and_a_file_gets_them_all(tmp_path, capsys):
    def row(number):
        site = Site("train.py", max(number, 2500), 1, float(number))
        return Row(f"aten::op{number}", "cpu", f"Reason {number}.", 1, float(number), 4, 4, (site,))

    report, huge, empty = autoshim.Report(map(row, range(3000))), tmp_path / "huge.json", tmp_path / "empty.json"
    report.save(huge)
    autoshim.Report().save(empty)
    for arguments, left_out in ([huge], "2,700"), ([huge, "--by", "line"], "200"), ([empty, huge], "2,700"):
        assert main(["report", *map(str, arguments), "--save", str(tmp_path / "all.html")]) == 0
        shown = capsys.readouterr().out
        assert "op2999" in shown and f"and {left_out} smaller rows" in shown and len(shown.splitlines()) < 1000
    assert (tmp_path / "all.html").read_text(encoding="utf-8").count("Reason ") == 3000
    lines = summary(report)
    assert "op2999" in lines[2] and "and 2,980 more ops" in lines[-3] and len(lines) < 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>", "not an autoshim report"),
        ("[]", "'format' is missing"),
        ('{"format": 2, "rows": []}', "format 2"),
        (json.dumps({"format": 1, "rows": [{"op": "exp", "route": "cpu", "reason": "", "calls": "many"}]}), "'calls'"),
        (json.dumps({"format": 1, "rows": [vars(Row("exp", "CPU", "", 1, 0.0, 0, 0, ()))]}), "route of 'exp' is 'CPU'"),
        ("[" * 200_000, "nested more deeply"),
        (" " * (33 << 20), "larger than the limit"),
    ],
    ids=["html", "list", "format", "field", "route", "nesting", "size"],
)
def test_a_bad_report_file_gets_one_message(tmp_path, capsys, text, message):
    (tmp_path / "bad.json").write_text(text, encoding="utf-8")
    assert main(["report", str(tmp_path / "bad.json")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.directml
def test_the_bytes_are_those_that_the_device_counted(enable, device):
    enable(TO_CPU)
    x = rand(10, 12).to(device)
    with autoshim.profile() as profile, device_traffic() as traffic:
        x.exp(), x.t().exp_(), x[:, 3].exp(), x[2:5].exp_(), x.median(1), (x > 0).cummax(0), x.half()[0, :3].exp()
    assert profile.report.bytes_to_host == traffic["device_to_host_bytes"]
    assert profile.report.bytes_to_device == traffic["host_to_device_bytes"]


@pytest.mark.directml
def test_observe_changes_nothing_and_shows_the_cost_of_the_backends_fallback(enable, device):
    enable(observe=True)
    x = rand(1000).to(device)
    with autoshim.profile() as profile, device_traffic() as traffic:
        torch.lerp(x, x, 0.5)
    assert (x * (x > 0)).dtype == torch.bool  # The bare backend's fault.
    assert routes(profile) == {"lerp": "fallback"}
    assert profile.report.bytes_to_host == traffic["device_to_host_bytes"] == 12000
    assert profile.report.bytes_to_device == traffic["host_to_device_bytes"] == 4000
