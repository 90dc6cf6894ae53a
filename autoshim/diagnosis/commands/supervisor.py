"""Running a program and reporting its failures. With `--learn`, adding rules for them and running it again."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoshim.diagnosis.crash import analysis, report, reproducer
from autoshim.diagnosis.crash.analysis import DEVICE_LOST, Crash
from autoshim.diagnosis.isolation.trial import Fault, Target
from autoshim.diagnosis.learn.learner import Learner
from autoshim.diagnosis.watching import findings
from autoshim.diagnosis.watching.findings import Findings
from autoshim.launch import process
from autoshim.launch.job import Job
from autoshim.launch.process import Ending
from autoshim.launch.replay import Replay
from autoshim.policy import editor
from autoshim.reporting import journal, progress
from autoshim.reporting.report import Report

_SEARCHING = "autoshim: trying similar calls, to find the narrowest rule..."


@dataclass(frozen=True)
class Attempt:
    """One run of the program."""

    job: Job
    ending: Ending
    report: Report | None
    findings: Findings
    crash: Crash | None

    @property
    def status(self) -> int:
        """The program's exit status, or 1 if that is 0 despite a wrong answer, a lost device or a child's crash."""
        return self.ending.status or int(bool(self.crash or self.findings.mismatches))

    @property
    def backend(self) -> str:
        return self.report.backends[0].split()[0] if self.report and self.report.backends else ""

    @property
    def target(self) -> Target:
        return Target(self.backend or None, policy=tuple(self.job.policy), builtin=self.job.builtin)

    @property
    def fatal(self) -> Fault | None:
        """The call to blame for a crash."""
        crash = self.crash
        if crash is None or not crash.calls or crash.was_killed:
            return None
        reason = f"{crash.cause} ({crash.message})" if crash.cause == DEVICE_LOST else crash.message or crash.cause
        return Fault(crash.culprit.call, "aborted", reason)

    @property
    def faults(self) -> list[Fault]:
        """The faults that a rule might fix. Lost writes are left out: they come from views, which no route changes."""
        survived = [Fault(each.call, each.kind, each.problem) for each in self.findings.items if each.kind != "lost"]
        return [*survived, self.fatal] if self.fatal else survived


def supervise(arguments: Sequence[str], job: Job, learn: str | None, max_runs: int) -> Attempt:
    """Run the program once, or with a `learn` file, until it needs no more rules. Returns the last run."""
    if learn is not None:
        return _learn(arguments, job, Path(learn).expanduser().resolve(), max_runs)
    attempt = _watch(arguments, job)
    if any(fault.status == "wrong" for fault in attempt.faults):
        _say("To have the rules written that fix this, add --learn autoshim.toml.\n")
    return attempt


def _watch(arguments: Sequence[str], job: Job, stdin: int | None = None) -> Attempt:
    """Run the program once, and say what went wrong with it."""
    with job.started() as started:
        ending = process.run(arguments, started, keep_stderr=job.record, stdin=stdin)
        folder = Path(started.folder)
        crash = analysis.examine(folder, ending) if job.record else None
        attempt = Attempt(job, ending, journal.read(folder), findings.read(folder), crash)
    if attempt.findings.mismatches or (job.verify and not ending.status):
        _say(attempt.findings.verdict())
    if crash is not None:
        _say(report.describe(crash, attempt.backend))
    return attempt


def advise(attempt: Attempt, offer_rule: bool) -> str | None:
    """Offer a rule and a script for the call that killed the program. Returns the script."""
    if attempt.fatal is None:
        return None
    if offer_rule:
        _say(_SEARCHING)
        if entries := Learner().entries([attempt.fatal], attempt.target):
            _say("To fix it, put this in autoshim.toml, or run again with --learn autoshim.toml:", *entries)
    is_lost = attempt.crash is not None and attempt.crash.cause == DEVICE_LOST
    source = reproducer.script(attempt.fatal.call, attempt.backend, reads_back=is_lost)
    with progress.waiting("Checking the script"):
        status = reproducer.status_of(source)
    if status in (0, None) or (status == 1 and not is_lost):
        note = "makes the same call. It survives here, so the data or an earlier op must matter"
    else:
        note = "dies too, without autoshim and without your data"
    _say(f"For a bug report, this script {note}:", source)
    return source


def _learn(arguments: Sequence[str], job: Job, path: Path, max_runs: int) -> Attempt:
    """Run the program and add rules to the file, until it succeeds, no new rule is found, or `max_runs` is reached."""
    learner, replay = Learner(), Replay()
    for run in range(1, max_runs + 1):
        policy = dict.fromkeys([*([str(path)] if path.exists() else []), *job.policy])
        with replay.stdin() as stdin:
            attempt = _watch(arguments, dataclasses.replace(job, policy=tuple(policy), record=True), stdin)
        if attempt.ending.interrupted:
            break
        if attempt.faults:
            _say(_SEARCHING)
        added = editor.add(path, learner.entries(attempt.faults, attempt.target))
        if added:
            _say(f"autoshim: added to {path}:", *added)
        if not attempt.status:
            outcome = f" on run {run}. {_how_to_use(path)}" if added or run > 1 else ", and there was nothing to learn"
            _say(f"autoshim: the program finished{outcome}.")
            break
        if not added:
            hint = "" if job.builtin else " --no-builtin also leaves out patches, which no rule can replace."
            _say(f"autoshim: stopping, with no progress: there is no new rule to learn from this run.{hint}")
            break
        if run == max_runs:
            _say(f"autoshim: stopping at the limit of --max-runs {max_runs}. The same command goes on from here.")
        else:
            _say(f"autoshim: rerunning the program from the start (run {run + 1} of at most {max_runs}).")
    return attempt


def _how_to_use(policy: Path) -> str:
    if policy == Path("autoshim.toml").resolve():
        return "Its rules are in autoshim.toml, which every later run in this folder reads"
    return f"Its rules are in {policy}: give later runs that file with --policy"


def _say(*paragraphs: str) -> None:
    print(*(f"\n{paragraph.rstrip()}" for paragraph in paragraphs), sep="\n", file=sys.stderr, flush=True)
