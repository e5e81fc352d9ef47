"""The servers that a test worker started exit when the worker crashes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
    pytest.mark.xdist_group("engines"),
]

EXIT_TIMEOUT = 60
WORKER_SCRIPTS = {
    "postgres": """
with servers.run_postgres() as server, server.open_connection():
    print("ready", flush=True)
    input()
""",
}


class Process(NamedTuple):
    pid: int
    start_time: int  # distinguishes processes that reuse a pid
    parent_pid: int
    name: str


def list_processes():
    """Return all processes except zombies."""
    processes = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            prefix, _, suffix = path.read_text(errors="replace").rpartition(")")
            pid, _, name = prefix.partition(" (")
            fields = suffix.split()
            if fields and fields[0] != "Z":
                processes.append(Process(int(pid), int(fields[19]), int(fields[1]), name))
    return processes


def find_descendants(pid, processes):
    for process in processes:
        if process.parent_pid == pid:
            yield process
            yield from find_descendants(process.pid, processes)


def filter_running(processes):
    running = {(process.pid, process.start_time) for process in list_processes()}
    return [process for process in processes if (process.pid, process.start_time) in running]


def kill_running(processes):
    for process in filter_running(processes):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("server_name", "program", "crash_signal"),
    [("postgres", "postgres", "SIGKILL"), ("postgres", "postgres", "SIGSEGV")],
)
def test_servers_exit_when_worker_crashes(server_name, program, crash_signal, request, tmp_path):
    request.getfixturevalue(f"{server_name}_installed")
    script = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    script += "from tests.data.engines import servers" + WORKER_SCRIPTS[server_name]
    with contextlib.ExitStack() as stack:
        worker = subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"TMPDIR": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(worker)
        stack.callback(worker.kill)
        assert "ready\n" in worker.stdout
        descendants = list(find_descendants(worker.pid, list_processes()))
        stack.callback(kill_running, descendants)
        assert sum(process.name == program for process in descendants) >= 2

        worker.send_signal(signal.Signals[crash_signal])

        assert worker.wait() == -signal.Signals[crash_signal]
        deadline = time.monotonic() + EXIT_TIMEOUT
        while filter_running(descendants) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert filter_running(descendants) == []
