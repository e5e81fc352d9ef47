"""Convert the demo's study to a deployment on loopback, and run each party in its own process."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path

from veilsum.analyses.registry import load_study_config
from veilsum.errors import PartyError
from veilsum.transport import credentials
from veilsum.transport.client import AnalystClient

STARTUP_TIMEOUT_SECONDS = 120
SHUTDOWN_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def start_deployment(
    study_path: Path,
    program: Sequence[str] = (sys.executable, "-m", "veilsum"),
    manual_sites: Sequence[str] = (),
) -> Generator[AnalystClient]:
    """Deploy the dry-run study at `study_path`, whose sites' data are in NAME.csv, and yield an analyst's client.

    The study file is rewritten with new keys. `program` is the command that runs veilsum. The sites in
    `manual_sites` require their owner's approval.
    """
    site_names = [site.name for site in load_study_config(study_path).sites]
    _add_deployment_settings(study_path, site_names)
    commands = {"coordinator": ["coordinator"]} | {
        name: ["site", "--data", f"{name}.csv"] for name in site_names
    }
    for name in manual_sites:
        commands[name] += ["--approval", "manual"]
    with contextlib.ExitStack() as stack:
        # SIGTERM must unwind this block, or the parties would outlive the demo.
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        processes = {
            name: stack.enter_context(_start_process(study_path, name, [*program, *command]))
            for name, command in commands.items()
        }
        client = AnalystClient(load_study_config(study_path), study_path.with_name("analyst.key"))
        _wait_until_online(client, processes, study_path.parent)
        yield client


def _add_deployment_settings(study_path: Path, site_names: Sequence[str]) -> None:
    text = study_path.read_text(encoding="utf-8")
    # The demo's last query must be refused for its cost, not for being undeclared.
    text = text.replace('unit = "row"\n', 'unit = "row"\ninteractive = true\n')
    for name in site_names:
        key_setting = credentials.generate_identity_key(study_path.with_name(f"{name}.key"))
        text = text.replace(f'data = "{name}.csv"', key_setting)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    certificate_setting = credentials.generate_coordinator_key(study_path.with_name("coordinator.key"))
    analyst_key_setting = credentials.generate_identity_key(study_path.with_name("analyst.key"))
    text += f'\n[coordinator]\nurl = "https://127.0.0.1:{free_port}"\n{certificate_setting}\n'
    text += f"\n[analysts.analyst]\n{analyst_key_setting}\n"
    study_path.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _start_process(study_path: Path, name: str, command: list[str]) -> Generator[subprocess.Popen[bytes]]:
    arguments = [*command, study_path.name, "--key", f"{name}.key"]
    with study_path.with_name(f"{name}.log").open("wb") as log:
        process = subprocess.Popen(
            arguments, cwd=study_path.parent, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _wait_until_online(
    client: AnalystClient, processes: Mapping[str, subprocess.Popen[bytes]], log_directory: Path
) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for name, process in processes.items():
            if process.poll() is not None:
                raise PartyError(f"The demo's {name} stopped. See {log_directory / f'{name}.log'}.")
        with contextlib.suppress(PartyError):
            if all(site.online for site in client.get_status().sites.values()):
                return
        time.sleep(0.1)
    raise PartyError(
        f"The demo's parties did not start in {STARTUP_TIMEOUT_SECONDS} s. See the logs in {log_directory}."
    )
