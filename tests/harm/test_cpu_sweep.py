"""A seeded part of the CPU sweep. `cpu_sweep.py` runs all of it."""

import re
from pathlib import Path

from support import python


def test_the_shim_changes_no_bit_on_the_cpu():
    done = python(Path(__file__).with_name("cpu_sweep.py"), "--samples", 1, "--share", 0.2)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"Of (\d+) calls", done.stdout)[1]) > 5000
