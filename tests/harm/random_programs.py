"""Random programs on the device against the CPU: values, dtypes, shapes, gradients, aliasing and errors.

    random_programs.py --count 5000 --seed 1

It prints how many are right, and a shrunk example of each distinct failure. The device is in worker processes, so
that an abort is one more failure, and so that the CPU's answer comes from a process without the shim.
"""

import argparse
import cmath
import collections
import contextlib
import functools
import gc
import os
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from harm.programs import Program, Run, Unfair, write

import autoshim
from autoshim.backends import discovery
from autoshim.diagnosis.isolation.worker import Crashed, Worker
from autoshim.routing.plan import PlanCache


class Failure(NamedTuple):
    problem: str
    lines: list
    crashed: bool = False

    def script(self):
        shown = re.match(r"t\d+(\.grad)?", self.problem)
        header = ["from math import inf, nan", "import torch, torch.nn.functional as F, autoshim.backends.discovery"]
        header += ["device = autoshim.backends.discovery.load().device()", "autoshim.enable()"]
        return "\n".join(
            [*header, *map(str, self.lines), *([f"print({shown[0]})"] if shown else []), f"# {self.problem}"]
        )

    def signature(self):
        """What failures with one cause tend to share: the last op, and the problem without its numbers."""
        last = next((line.code for line in self.lines[::-1] if line.kind and ".detach().fill_" not in line.code), "")
        symptom = self.problem.split(":")[0]
        is_telling = re.search("RecursionError", symptom)
        return re.sub(r"t\d+|\(?-?(\d+\.?\d*|inf|True|False)\)?", "", symptom if is_telling else f"{last} {symptom}")


@functools.cache
def _device():
    return discovery.load(os.environ.get("AUTOSHIM_TEST_DEVICE")).device()


@functools.cache
def _caches():
    return [found for found in gc.get_objects() if type(found) is PlanCache]


def _start_shimmed():
    autoshim.enable(devices=[_device().type], report=False)


def _state(run):
    return {
        name: (str(t.dtype), tuple(t.shape), t.requires_grad, t.device.type, t.detach().cpu().flatten().tolist())
        for name, t in (run.tensors | run.gradients).items()
    }


def _observe(lines, checks, device=None, cold=False):
    """The tensors after the lines and after the checks. An error ends it, as `(line's index, message)`."""
    if cold:
        for cache in _caches():
            cache.clear()
    run, states, at = Run(device or _device()), [], 0
    try:
        for part in (lines, checks):
            for line in part:
                run.execute(line)
                at += 1
            states.append(_state(run))
    except Exception as error:
        return states, (at, f"{type(error).__name__}: {error}".splitlines()[0][:200])
    return states, None


def _is_close(got, want, tolerance):
    if got == want or (cmath.isnan(got) and cmath.isnan(want)):
        return True
    return cmath.isfinite(want) and abs(got - want) <= tolerance


def _difference(program, got, want):
    on_device = program.on_device()
    for name in want:
        if name not in got:
            return f"{name} is missing"
        tensor = program.run.tensors.get(name)
        memory = program.gradients if tensor is None else program.memory(tensor)
        for trait, mine, theirs in zip(["dtype", "shape", "requires_grad"], got[name], want[name], strict=False):
            if mine != theirs:
                return f"{name} has the wrong {trait}: {mine}, where the CPU has {theirs}"
        if name in on_device and got[name][3] == "cpu":
            return f"{name} has left the device"
        tolerance = memory.eps * memory.scale
        if not all(_is_close(*pair, tolerance) for pair in zip(got[name][4], want[name][4], strict=True)):
            return f"{name} has wrong values: {got[name][4]}, where the CPU has {want[name][4]}"
    return next((f"{name} should not exist" for name in got if name not in want), None)


def _failure(program, worker, cold=False):
    """How one run of the program in the worker goes wrong, if it does."""
    lines, checks = program.lines, [] if program.raises else program.alias_checks()
    wanted, error = _observe(lines, checks, torch.device("cpu"))
    assert bool(error) == program.raises, (lines, error)
    try:
        states, error = worker.call(_observe, lines, checks, None, cold)
    except Crashed as crash:
        return Failure(f"crashes: {crash}", lines + checks, crashed=True)
    for got, want, shown in zip(states, wanted, [lines, lines + checks], strict=False):
        if problem := _difference(program, got, want):
            return Failure(problem, shown)
    if error and not (program.raises and error[0] == len(lines) - 1):
        return Failure(f"raises {error[1]}", (lines + checks)[: error[0] + 1])
    if program.raises and not error:
        return Failure("does not raise the CPU's error", lines)
    return None


class Judge(contextlib.ExitStack):
    """Runs programs cold, where each call is the first of its kind, and warm, among all that earlier ones left."""

    def __init__(self):
        super().__init__()
        self._cold = self.enter_context(Worker(_start_shimmed))
        self._warm = self.enter_context(Worker(_start_shimmed))

    @functools.cached_property
    def _bare(self):
        return self.enter_context(Worker(_device))

    def failure(self, program):
        if found := _failure(program, self._cold, cold=True):
            return found
        found = _failure(program, self._warm) or _failure(program, self._warm)
        return found and found._replace(problem=f"{found.problem} (only when warm)")

    def is_right_bare(self, program):
        aborts = re.search("bfloat16|complex", " ".join(map(str, program.lines))) and self._is_directml
        return not aborts and _failure(program, self._bare) is None

    @functools.cached_property
    def _is_directml(self):
        """It aborts on any bfloat16 or complex tensor, and each abort costs the seconds of a new process."""
        return self._bare.call(_has_directml)

    def shrink(self, program, failure):
        """Drop lines and modes while the program stays fair and fails. Returns the program, and its failure."""
        for _ in range(1 if failure.crashed else 2):
            for line in reversed(program.lines):
                if line not in program.lines:
                    continue
                at = program.lines.index(line)
                before, after = program.lines[:at], program.lines[at + 1 :]
                for lines in (_without(line.result, before + after), [*before, line._replace(mode=""), *after]):
                    with contextlib.suppress(Unfair):
                        smaller = Program(lines)
                        if lines != program.lines and (found := self.failure(smaller)):
                            program, failure = smaller, found
                            break
        return program, failure


def _has_directml():
    return "torch_directml" in sys.modules


def _without(name, lines):
    """The lines that do not need this variable."""
    gone, kept = {name}, []
    for line in lines:
        if gone.isdisjoint(re.findall(r"\bt\d+\b", line.code)):
            kept.append(line)
        else:
            gone.add(line.result)
    return kept


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink-crashes", action="store_true", help="each attempt costs a new process")
    options = parser.parse_args()
    counts = dict.fromkeys(["right", "wrong", "crashed", "right bare but wrong with the shim"], 0)
    seen = collections.Counter()
    with Judge() as judge:
        for number in range(options.count):
            program = write(random.Random(f"{options.seed}/{number}"))
            failure = judge.failure(program)
            counts["right" if not failure else "crashed" if failure.crashed else "wrong"] += 1
            if not failure:
                continue
            harmed = judge.is_right_bare(program)
            if options.shrink_crashes or not failure.crashed:
                program, failure = judge.shrink(program, failure)
                harmed = harmed or judge.is_right_bare(program)
            counts["right bare but wrong with the shim"] += harmed
            seen[failure.signature(), harmed] += 1
            if seen[failure.signature(), harmed] == 1:
                print(f"# Program {number}{', RIGHT BARE' * harmed}\n{failure.script()}\n", flush=True)
    print(f"Of {options.count} programs:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return int(counts["right"] < options.count)


if __name__ == "__main__":
    sys.exit(main())
