"""`veilsum demo --network --console`: a running deployment in which one site's owner has a request to decide."""

import os
import shlex
import threading
import time
from pathlib import Path

from veilsum.analyses.registry import load_study_config
from veilsum.cli import output
from veilsum.cli.demo.deployment import STARTUP_TIMEOUT_SECONDS, start_deployment
from veilsum.config.requests import Release
from veilsum.console.server import serve_console
from veilsum.errors import Error, PartyError
from veilsum.transport.client import AnalystClient
from veilsum.transport.request_store import QueuedRequest, RequestStore


def run_console_demo(study_path: Path, site_name: str) -> None:
    """Deploy the demo's study with manual approval at `site_name`, and serve its console until a stop signal.

    The first release is approved and made, so that the console has a result to show. The second is left waiting.
    """
    with start_deployment(study_path, manual_sites=[site_name]) as client:
        client.show_notice = lambda _: None
        config = load_study_config(study_path)
        store = RequestStore(config, site_name)
        first_release, second_release = config.releases.values()
        thread = threading.Thread(target=client.make_release, args=[first_release], daemon=True)
        thread.start()
        store.decide_request(_wait_for_request(store).id, "approved", "By the demo.")
        thread.join()
        threading.Thread(target=_report_release, args=[client, second_release], daemon=True).start()
        _wait_for_request(store)

        def print_instructions(url: str) -> None:
            study = shlex.quote(os.path.relpath(study_path))
            key = shlex.quote(os.path.relpath(study_path.with_name("analyst.key")))
            output.print_heading(
                f"Five sites are running. {second_release.name!r} waits for the owner of {site_name}."
            )
            print(f"Open that site's console, and approve or decline it:\n\n    {url}\n")
            print("To send another request as the analyst:\n")
            print(f'    veilsum query {study} "SELECT AVG(area) FROM data" --epsilon 0.1 --key {key}\n')
            print("Ctrl-C stops every party.", flush=True)

        serve_console(study_path, site_name, None, print_instructions)


def _report_release(client: AnalystClient, release: Release) -> None:
    try:
        client.make_release(release)
    except Error as error:
        output.print_message(f"The analyst is told: {error}")
    else:
        output.print_message(f"The analyst has the result of {release.name!r}.")


def _wait_for_request(store: RequestStore) -> QueuedRequest:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        for request in store.list_requests():
            if request.state == "pending":
                return request
        time.sleep(0.05)
    raise PartyError(f"The demo's request did not arrive. See the logs in {store.path.parent}.")
