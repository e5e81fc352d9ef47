"""Temporary studies over public or synthetic data."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import veilsum


@contextlib.contextmanager
def open_temporary_study(
    columns: str, frame: dict, sites: int = 0, unit: str = '"row"', trust: str = ""
) -> Iterator[veilsum.Study]:
    """Yield a study of `frame` whose ledger is deleted on exit.

    If `sites` is positive, the rows are distributed round-robin to that many sites. `columns`, `unit` and `trust`
    are TOML fragments; a non-empty `trust` also configures a simulated enclave.
    """
    text = f'name = "bench"\nunit = {unit}\n[budget]\nepsilon = 1e9\ndelta = 0.5\n[columns]\n{columns}\n'
    data_by_site = {
        f"s{index}": {name: cells[index::sites] for name, cells in frame.items()} for index in range(sites)
    }
    if sites:
        text += f"[trust]\nsites_per_person = 1\n{trust}\n"
        text += "".join(f"[sites.{name}]\n" for name in data_by_site)
        if trust:
            text += '[enclave]\nplatform = "simulated"\n'
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "study.toml")
        path.write_text(text, encoding="utf-8")
        yield veilsum.Study.load(path, data_by_site or frame)
