import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from autoshim.diagnosis.isolation.worker import Crashed, Worker, WorkerError


def test_a_worker_is_spawned_and_so_inherits_no_loaded_backend():
    with Worker() as process:
        assert process.call(eval, "'torch' in __import__('sys').modules") is False


def test_a_worker_reports_its_message_and_is_replaced():
    with Worker() as process:
        first = process.call(os.getpid)
        with pytest.raises(Crashed, match="Check failed: rank") as crash:
            process.call(exec, "import os; os.write(2, b'[F1225 05:54:29 dml.cc:7] Check failed: rank'); os.abort()")
        assert "dml.cc" not in str(crash.value) and not crash.value.hung
        assert process.call(os.getpid) not in (first, os.getpid())


def test_a_hang_is_cut_short():
    with Worker(seconds=2) as process:
        with pytest.raises(Crashed) as crash:
            process.call(time.sleep, 600)
        assert crash.value.hung
        assert process.call(abs, -1) == 1


def test_an_exception_comes_back_and_the_worker_lives_on():
    with Worker() as process:
        pid = process.call(os.getpid)
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            process.call(divmod, 1, 0)
        assert process.call(os.getpid) == pid


def test_a_crash_during_setup_is_not_blamed_on_the_call():
    with Worker(functools.partial(os._exit, 3)) as process, pytest.raises(WorkerError, match="while starting"):
        process.call(abs, -1)


def test_a_call_is_not_blamed_when_its_worker_is_closed_under_it(tmp_path):
    started = tmp_path / "started"
    with ThreadPoolExecutor() as threads:
        with Worker() as process:
            call = threads.submit(process.call, exec, f"import time; open({str(started)!r}, 'w'); time.sleep(600)")
            while not (started.exists() or call.done()):
                time.sleep(0.01)
        with pytest.raises(WorkerError, match="closed"):
            call.result()
