"""Reloads a running party's study file and data when they change on disk. No request affects what is loaded."""

import logging
import threading
import time
from pathlib import Path

from veilsum.analyses import registry
from veilsum.config.schema import DataSource, SiteConfig, StudyConfig
from veilsum.data import files
from veilsum.data.files import FileFingerprint
from veilsum.errors import DataError, StudyError
from veilsum.plan import Dataset
from veilsum.protocol import readiness
from veilsum.protocol.session import build_roster
from veilsum.transport import api

# A file that was modified more recently may still be open for writing.
MIN_FILE_AGE_SECONDS = 1.0
MAX_WRITE_WAIT_SECONDS = 5.0
LOAD_RETRY_SECONDS = 10

logger = logging.getLogger("veilsum")


class StudyFile:
    """A deployment's study file. It is thread-safe.

    Attributes:
        config: The last version that could be applied.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = threading.Lock()
        self._fingerprint = FileFingerprint.from_path(self.path)
        self.config = registry.load_study_config(path)
        self._startup_settings = _get_startup_settings(self.config)
        self._error_text = ""

    def get_current_config(self) -> StudyConfig:
        """Return the current content, which is the same object until the file changes.

        Raise StudyError while the file is invalid or needs a restart. The previous version is not used meanwhile,
        because the edit may have been meant to revoke something.
        """
        with self._lock:
            if not self._fingerprint.is_current():
                self._reload()
            if self._error_text:
                raise StudyError(self._error_text)
            return self.config

    def _reload(self) -> None:
        self._fingerprint = FileFingerprint.from_path(self.path)
        self._error_text = f"{self.path.name} could not be read."  # stays if an unexpected error propagates
        try:
            config = registry.load_study_config(self.path)
            for key, value in _get_startup_settings(config).items():
                if value != self._startup_settings[key]:
                    raise StudyError(
                        f"{self.path.name}: {key} changed. Restart this party, or undo the change."
                    )
            build_roster(config)  # validates [trust] against the number of sites
        except StudyError as error:
            self._error_text = str(error)
            logger.warning("New releases are refused until the study file is corrected. %a", self._error_text)
            return
        self._error_text = ""
        self.config = config
        logger.info("Reloaded the study file.")


class ReloadingDataset:
    """A site's dataset. An attempt at a release keeps the dataset with which it began.

    Attributes:
        error: Why the last load failed, or None if it succeeded.
        loaded_at: The POSIX time of the last successful load.
    """

    def __init__(self) -> None:
        self.error: DataError | None = DataError("The data has not been loaded.")
        self.loaded_at: float | None = None
        self._dataset: Dataset | None = None
        self._version: object = None
        self._attempted_at = 0.0

    def get_dataset(self) -> Dataset:
        """Return the loaded dataset, or raise the `DataError` of the last load."""
        if self._dataset is None:
            raise (self.error or DataError("The data has not been loaded.")).with_traceback(None)
        return self._dataset

    def refresh(self, config: StudyConfig, site: SiteConfig, source: DataSource) -> None:
        """Load `source` if it or its settings have changed. A database is queried live, and is loaded only once."""
        fingerprints = _fingerprint_files(source)
        settings = (config.declarations, site, source)
        is_retry_due = self.error and time.monotonic() - self._attempted_at > LOAD_RETRY_SECONDS
        if (settings, fingerprints) == self._version and not (is_retry_due and source.url):
            return
        is_first_load = self._version is None
        self._dataset = None
        self._attempted_at = time.monotonic()
        try:
            if not is_first_load:
                fingerprints = _wait_until_unchanged(source, fingerprints)
            self._version = (settings, fingerprints)
            dataset = readiness.create_site_loader(config, site, source)()
            if _fingerprint_files(source) != fingerprints:
                raise DataError("The data changed while it was being loaded. It will be loaded again.")
        except DataError as error:
            self.error = error
            if not is_first_load:
                logger.warning(
                    "The site is not ready until its data is corrected. %a", error.redacted_message
                )
            return
        self._dataset = dataset
        self.error = None
        self.loaded_at = time.time()
        if not is_first_load:
            logger.info("Reloaded the data.")


def _get_startup_settings(config: StudyConfig) -> dict[str, object]:
    """Return the settings that determine a party's ledger, identity and connections."""
    deployment = api.require_deployment(config)
    return {
        "name": config.name,
        "its directory": config.directory,
        "[sites] or [enclave]": api.get_worker_keys(config),
        "[coordinator]": (deployment.url, deployment.certificate, deployment.ca),
    }


def _fingerprint_files(source: DataSource) -> list[FileFingerprint]:
    """Return a fingerprint of each file of every private table of `source`, or of the archive that contains it."""
    paths = []
    for table_source in source.list_private_sources():
        if table_source.path is not None:
            try:
                paths += files.find_files(table_source.path)
            except DataError:
                paths.append(table_source.path)
    return [
        FileFingerprint.from_path(next((parent for parent in path.parents if parent.is_file()), path))
        for path in paths
    ]


def _wait_until_unchanged(source: DataSource, fingerprints: list[FileFingerprint]) -> list[FileFingerprint]:
    """Return the fingerprints once they are stable, so that a partly written export is not taken for the table."""
    deadline = time.monotonic() + MAX_WRITE_WAIT_SECONDS
    while fingerprints:
        time.sleep(MIN_FILE_AGE_SECONDS)
        previous_fingerprints = fingerprints
        fingerprints = _fingerprint_files(source)
        if fingerprints == previous_fingerprints:
            break
        if time.monotonic() > deadline:
            raise DataError("The data is still being written. It will be loaded when it stops changing.")
    return fingerprints
