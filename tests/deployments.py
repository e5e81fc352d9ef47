"""Deployments on loopback. Each party is a process that runs the real CLI, forked after the imports."""

import contextlib
import multiprocessing
import os
import socket
import sys
import time

import veilsum
from tests import studies
from veilsum import cli
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.transport import credentials
from veilsum.transport.client import AnalystClient
from veilsum.transport.request_store import RequestStore

COUNT_SQL = "SELECT COUNT(*) AS n FROM data"
TIMEOUT_SECONDS = 60

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(
    [
        "anyio._backends._asyncio",
        "duckdb",
        "httpcore",
        "pydantic.type_adapter",  # Typer imports it if it is installed
        "pytest",
        "uvicorn.protocols.http.h11_impl",
        "veilsum.cli",
        "veilsum.cli.output",
        "veilsum.console.server",
        "veilsum.study",
        "veilsum.transport.enrollment",
        "veilsum.transport.server",
        "veilsum.transport.worker",
    ]
)


class ProcessGroup(contextlib.AbstractContextManager):
    """Processes that run in the directory of `path`. Each calls `hook(name)` before it runs its command."""

    def __init__(self, path, hook=None):
        self.path = path
        self.hook = hook
        self.processes = {}

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill_party(name)

    def spawn_process(self, name, *arguments):
        """Run `veilsum *arguments`, replacing the process and the log file called `name`."""
        self.kill_party(name)
        log_path = self.path.with_name(f"{name}.log")
        log_path.write_bytes(b"")
        self.processes[name] = _fork_context.Process(target=_run_cli, args=(arguments, log_path, self.hook))
        self.processes[name].start()

    def kill_party(self, name):
        if process := self.processes.pop(name, None):
            process.kill()
            process.join()

    def wait_for_exit(self, name):
        """Return the exit status of the process `name`."""
        self.processes[name].join(TIMEOUT_SECONDS)
        return self.processes[name].exitcode

    def read_log(self, name):
        return self.path.with_name(f"{name}.log").read_text(encoding="utf-8")

    def wait_for_log(self, name, text):
        wait_until(lambda: text in self.read_log(name) or not self.processes[name].is_alive())
        assert text in self.read_log(name), self.read_log(name)


class LocalDeployment(ProcessGroup):
    """The parties of the study file at `path`."""

    def __init__(self, path, hook=None):
        super().__init__(path, hook)
        self.config = registry.load_study_config(path)
        self.key = path.with_name("analyst.key")
        self.sites = [site.name for site in self.config.sites]
        self.address = ("127.0.0.1", int(self.config.deployment.url.rpartition(":")[2]))

    def start_party(self, name, *extra_arguments, study=None):
        """Start or restart a party and wait until it is ready. `extra_arguments` override the default options."""
        command = [name] if name in ("coordinator", "enclave") else ["site", "--data", f"{name}.csv"]
        self.spawn_process(name, *command, study or self.path, "--key", f"{name}.key", *extra_arguments)
        self.wait_for_log(name, "Listening" if name == "coordinator" else "is ready")

    def start_all(self):
        for name in ["coordinator", *self.sites]:
            self.start_party(name)
        if self.config.enclave:
            self.start_party("enclave")
        return self.wait_until_online()

    def wait_until_online(self):
        analyst = AnalystClient(registry.load_study_config(self.path), self.key)
        wait_until(lambda: all(site.online for site in analyst.get_status().sites.values()))
        return self

    def run_command(self, command, *arguments, key="analyst.key", study=None):
        """Run a CLI command, and return its exit status and its combined stdout and stderr."""
        self.spawn_process("command", command, study or self.path, "--key", key, *arguments)
        return self.wait_for_exit("command"), self.read_log("command")

    def load_study(self, **options):
        return veilsum.Study.load(self.path, key=self.key, **options)

    def open_store(self, site):
        return RequestStore(self.config, site)

    def wait_for_requests(self, site, count=1):
        """Return the ids of the pending requests at `site`, once there are `count`."""

        def list_pending_ids():
            return [
                request.id for request in self.open_store(site).list_requests() if request.state == "pending"
            ]

        wait_until(lambda: len(list_pending_ids()) == count)
        return list_pending_ids()

    def run_owner_command(self, site, action, *arguments):
        """Run `veilsum requests ACTION` for `site`, and return its exit status and output."""
        self.spawn_process("owner", "requests", action, self.path, *arguments, "--site", site)
        return self.wait_for_exit("owner"), self.read_log("owner")

    def get_spent_epsilons(self):
        """Return the ε spent in the coordinator's ledger, followed by that in each site's ledger."""
        return [Ledger.from_config(self.config, name).get_spent().epsilon for name in [None, *self.sites]]

    def copy_study_file(self, old, new):
        """Return the path of a copy of the study file in which `old` is replaced by `new`."""
        copy_path = self.path.with_name("copy.toml")
        copy_path.write_bytes(self.path.read_bytes())
        studies.replace_in_file(copy_path, old, new)
        return copy_path


def write_deployment(
    directory, *, sites=3, interactive=True, tls=None, timeout=TIMEOUT_SECONDS, enclave=None, **options
):
    """Write a deployment's study file, keys and data files, and return the study file's path.

    `tls` is a TOML line that replaces the pinned certificate. `enclave` is an [enclave] table without its key.
    """
    path = studies.write_study(directory, sites=sites, **options)
    for site_index in range(sites):
        key_line = credentials.generate_identity_key(path.with_name(f"s{site_index}.key"))
        studies.replace_in_file(path, f'data = "s{site_index}.csv"', key_line)
    url = f"https://127.0.0.1:{find_free_port()}"
    certificate_line = credentials.generate_coordinator_key(path.with_name("coordinator.key"))
    analyst_key_line = credentials.generate_identity_key(path.with_name("analyst.key"))

    text = path.read_text(encoding="utf-8")
    if interactive:
        text = "interactive = true\n" + text
    text += f'[coordinator]\nurl = "{url}"\ntimeout = {timeout}\n{tls or certificate_line}\n'
    text += f"[analysts.ana]\n{analyst_key_line}\n"
    if enclave:
        text += f"{enclave}\n{credentials.generate_identity_key(path.with_name('enclave.key'))}\n"
    path.write_text(text, encoding="utf-8")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def _run_cli(arguments, log_path, hook):
    os.chdir(log_path.parent)
    os.environ["VEILSUM_STATE_DIR"] = str(
        log_path.with_name("state")
    )  # not that of the fork server's first test
    with log_path.open("ab") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    if hook:
        hook(log_path.stem)
    sys.argv = ["veilsum", *map(str, arguments)]
    cli.main()
