"""Sets up a deployment: the coordinator issues invitations, collects each party's key and distributes the study file.

Claim: the coordinator is not trusted with the keys. Each party checks that the file lists its own key under its own
name, and confirms the file's fingerprint with the other parties. If the fingerprints agree, every honest party's key
in the file is authentic. Assumption: the parties compare them over a channel that the coordinator does not control.
"""

import asyncio
import base64
import hashlib
import logging
import secrets
import shutil
import time
import tomllib
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import tomlkit
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from veilsum.analyses import registry
from veilsum.config import key_files, loader
from veilsum.config.schema import DeploymentConfig, StudyConfig
from veilsum.config.sites import KEY_PREFIX
from veilsum.config.validation import check_name, convert_table, error_context, read_toml
from veilsum.errors import InputError, PartyError, ProtocolError, StudyError
from veilsum.protocol import messages
from veilsum.protocol.session import build_roster
from veilsum.results.render import escape_text
from veilsum.transport import api, credentials
from veilsum.transport.admission import (
    ANONYMOUS_REQUESTS_PER_SECOND,
    MAX_TRACKED_ADDRESSES,
    ConnectionLimiter,
    RateLimiter,
)
from veilsum.transport.client import CoordinatorUnreachable, HttpsConnection, generate_backoff_delays
from veilsum.transport.process import handle_stop_signals
from veilsum.transport.server import HttpsServer, create_listener, read_body

STUDY_FILE_NAME = "study.toml"
UNCONFIRMED_FILE_NAME = "study.unconfirmed.toml"
COORDINATOR_KEY_NAME = "coordinator.key"

MAX_INVITATION_BYTES = 2**16
MAX_ENROLLMENT_BYTES = 2**10
# A coordinator that wants two files with one fingerprint needs about 2^80 attempts.
FINGERPRINT_BYTES = 20

_ROSTER_FILE_NAME = "enrollment.json"

logger = logging.getLogger("veilsum")

Role = Literal["site", "analyst", "enclave"]


class Invitation(msgspec.Struct, frozen=True):
    """The content of an invitation file. `secret` lets its holder register one key for the party."""

    study: str
    role: Role
    name: str
    url: str
    certificate: str
    secret: str


class _Party(msgspec.Struct):
    role: Role
    name: str
    secret_digest: str
    key: str | None = None  # the public key, in hexadecimal


class _Roster(msgspec.Struct):
    url: str
    parties: list[_Party]


class _Enroll(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    secret: str
    key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class _EnrollmentState(msgspec.Struct, frozen=True):
    awaited_names: list[str]
    study_text: str | None  # once every party has a key


_enroll_decoder = msgspec.msgpack.Decoder(_Enroll)
_state_decoder = msgspec.msgpack.Decoder(_EnrollmentState)


class EnrollmentHost:
    """The coordinator's side. Its state is in `directory`, so the same command continues after a restart.

    Args:
        template_path: A study file with [sites] and no keys, as for a dry run.
        directory: Where to write the invitations, the TLS key and the deployment's study file.
        url: The address at which the other parties reach the coordinator.
        analyst_names: The analysts to invite.
    """

    def __init__(self, template_path: Path, directory: Path, url: str, analyst_names: Sequence[str]) -> None:
        self.study_path = directory / STUDY_FILE_NAME
        self.key_path = directory / COORDINATOR_KEY_NAME
        self.invitation_directory = directory / "invitations"
        self._roster_path = directory / _ROSTER_FILE_NAME
        self._rate_limiter = RateLimiter(MAX_TRACKED_ADDRESSES)
        self.route = Route(api.ENROLLMENT_PATH, self._handle_enrollment, methods=["POST"])

        with error_context(template_path.name):
            table = loader.read_study_file(template_path)
            self._template_text = template_path.read_text(encoding="utf-8-sig")
            parties = _list_parties(table, analyst_names)
            config = self._validate_template(url, parties, template_path.parent)
        url = api.require_deployment(config).url
        try:
            if self._roster_path.exists():
                self._roster = msgspec.json.decode(self._roster_path.read_bytes(), type=_Roster)
            else:
                self._issue_invitations(directory, config.name, _Roster(url, parties))
            _copy_public_files(config, directory)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(
                f"{directory} cannot be used: {error}. Choose another directory with --out."
            ) from None
        invited = {(party.role, party.name) for party in self._roster.parties}
        if self._roster.url != url or invited != {(party.role, party.name) for party in parties}:
            raise InputError(
                f"{directory} holds invitations for another url or other parties. Repeat the earlier options, or "
                "choose another directory with --out."
            )

    @property
    def awaited_names(self) -> list[str]:
        """The parties that have not registered a key."""
        return [party.name for party in self._roster.parties if party.key is None]

    def wait_for_parties(self, listen_address: str | None) -> bool:
        """Serve enrollments until the study file is written. Return False if a stop signal came first."""
        if self.study_path.exists():
            return True
        listener = ConnectionLimiter(
            create_listener(self._roster.url, listen_address), len(self._roster.parties)
        )
        tls_context = credentials.create_server_context(self.key_path, None)
        server = HttpsServer(Starlette(routes=[self.route]), listener, tls_context, asyncio.Event())
        with handle_stop_signals(is_busy=lambda: True) as stop_event, server.serve():
            logger.info("Waiting for %s to join.", ", ".join(self.awaited_names))
            while self.awaited_names and not stop_event.wait(0.1):
                server.check_running()
        if stop_event.is_set():
            return False
        certificate = credentials.read_certificate(self.key_path)
        text = _build_study_text(self._template_text, self._roster.url, certificate, self._roster.parties)
        _replace_file(self.study_path, text.encode())
        return True

    def _validate_template(self, url: str, parties: Sequence[_Party], directory: Path) -> StudyConfig:
        """Return the deployment's configuration with placeholder keys, so that errors precede any invitation."""
        placeholders = [
            msgspec.structs.replace(party, key=f"{index:064x}") for index, party in enumerate(parties)
        ]
        text = _build_study_text(self._template_text, url, "", placeholders)
        config = registry.build_study_config(tomllib.loads(text), directory)
        build_roster(config)
        return config

    def _issue_invitations(self, directory: Path, study_name: str, roster: _Roster) -> None:
        if directory.exists() and any(directory.iterdir()):
            raise InputError(f"{directory} is not empty. Choose another directory with --out.")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.invitation_directory.mkdir(mode=0o700)
        credentials.generate_coordinator_key(self.key_path)
        certificate = credentials.read_certificate(self.key_path)
        for party in roster.parties:
            secret = secrets.token_urlsafe(24)
            party.secret_digest = _compute_secret_digest(secret)
            invitation = Invitation(study_name, party.role, party.name, roster.url, certificate, secret)
            text = tomlkit.dumps(msgspec.to_builtins(invitation))
            key_files.write_private_file(
                self.invitation_directory / f"{party.name}.invitation", text.encode()
            )
        self._roster = roster
        _replace_file(self._roster_path, msgspec.json.encode(roster))

    async def _handle_enrollment(self, request: Request) -> Response:
        self._rate_limiter.consume_token(
            request.client and request.client.host, ANONYMOUS_REQUESTS_PER_SECOND
        )
        try:
            enrollment = messages.decode_message(
                _enroll_decoder, await read_body(request, MAX_ENROLLMENT_BYTES)
            )
        except ProtocolError:
            raise HTTPException(HTTPStatus.BAD_REQUEST) from None
        secret_digest = _compute_secret_digest(enrollment.secret)
        party = next((party for party in self._roster.parties if party.secret_digest == secret_digest), None)
        if party is None:
            raise HTTPException(HTTPStatus.UNAUTHORIZED)
        key = enrollment.key.hex()
        if party.key is None and all(other.key != key for other in self._roster.parties):
            party.key = key
            _replace_file(self._roster_path, msgspec.json.encode(self._roster))
            logger.info("The %s %r has joined.", party.role, party.name)
        if party.key != key:
            raise HTTPException(HTTPStatus.CONFLICT)
        study_text = None
        if self.study_path.exists():
            study_text = self.study_path.read_bytes().decode("utf-8-sig")
            if key not in study_text:  # the party has since been removed
                raise HTTPException(HTTPStatus.UNAUTHORIZED)
        return Response(messages.encode_message(_EnrollmentState(self.awaited_names, study_text)))


def read_invitation(path: Path) -> Invitation:
    """Read and validate the invitation file at `path`."""
    with error_context(str(path)):
        invitation = convert_table(read_toml(path, "invitation", MAX_INVITATION_BYTES), Invitation)
        check_name(invitation.name)
        check_name(invitation.study)
        if not invitation.url.startswith("https://"):
            raise StudyError("Its url must begin with https://.")
    return invitation


def fetch_study_file(invitation: Invitation, key_path: Path, unconfirmed_path: Path) -> StudyConfig:
    """Register the key in `key_path`, which is generated if necessary, and wait for the study file.

    The file is written to `unconfirmed_path`. One from the same invitation is kept, because the owner may have read it.
    """
    if not key_path.exists():
        credentials.generate_identity_key(key_path)
    public_key = credentials.get_public_key(credentials.load_identity_key(key_path))
    if not (unconfirmed_path.exists() and matches_invitation(unconfirmed_path, invitation)):
        _replace_file(unconfirmed_path, _wait_for_study_text(invitation, public_key).encode())
    config = registry.load_study_config(unconfirmed_path)
    listed_keys: dict[Role, Mapping[str, bytes | None]] = {
        "site": {site.name: site.key for site in config.sites},
        "analyst": api.require_deployment(config).analysts,
        "enclave": {invitation.name: config.enclave.key if config.enclave else None},
    }
    is_key_listed = listed_keys[invitation.role].get(invitation.name) == public_key
    if not (is_key_listed and matches_invitation(unconfirmed_path, invitation)):
        raise ProtocolError(
            f"{unconfirmed_path} is not the study {invitation.study!r} with your key under {invitation.name!r}. "
            "Do not use it, and tell the other parties."
        )
    return config


def matches_invitation(study_path: Path, invitation: Invitation) -> bool:
    """Return whether the study file at `study_path` has the name and the coordinator of `invitation`."""
    config = registry.load_study_config(study_path)
    deployment = api.require_deployment(config)
    has_same_certificate = (deployment.certificate or "").split() == invitation.certificate.split()
    return has_same_certificate and (config.name, deployment.url) == (invitation.study, invitation.url)


def compute_fingerprint(study_path: Path) -> str:
    """Return a hash of the file at `study_path`, in groups that can be read aloud."""
    text = base64.b32encode(hashlib.sha256(study_path.read_bytes()).digest()[:FINGERPRINT_BYTES]).decode()
    return "-".join(text[start : start + 4] for start in range(0, len(text), 4))


def _wait_for_study_text(invitation: Invitation, public_key: bytes) -> str:
    deployment = DeploymentConfig(invitation.url, invitation.certificate, None, 0, {}, False)
    connection = HttpsConnection(deployment)
    body = messages.encode_message(_Enroll(invitation.secret, public_key))
    last_notice = ""
    delays = generate_backoff_delays()
    try:
        while True:
            try:
                state = _send_enrollment(connection, body)
            except CoordinatorUnreachable as error:
                notice = f"{error} Retrying."
            else:
                if state.study_text is not None:
                    return state.study_text
                awaited = escape_text(", ".join(state.awaited_names)[:300]) or "the study file"
                notice = f"Your key is registered. Waiting for {awaited}."
            if notice != last_notice:
                logger.info("%s", notice)
                last_notice = notice
            time.sleep(min(next(delays), 1))
    finally:
        connection.close()


def _send_enrollment(connection: HttpsConnection, body: bytes) -> _EnrollmentState:
    response = connection.post(api.ENROLLMENT_PATH, body, {})
    if response.status == HTTPStatus.OK:
        return messages.decode_message(_state_decoder, response.body)
    if response.status == HTTPStatus.CONFLICT:
        raise PartyError(
            "This invitation was already used with another key. If you did not use it, tell the coordinator's "
            "operator, who must start again with new invitations."
        )
    if response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500:
        raise CoordinatorUnreachable(f"The coordinator is busy or stopping (HTTP {response.status}).")
    raise PartyError(
        f"The coordinator does not accept this invitation (HTTP {response.status}). Check that it runs "
        "`veilsum host` with the directory that issued it."
    )


def _list_parties(table: Mapping[str, object], analyst_names: Sequence[str]) -> list[_Party]:
    sites = table.get("sites")
    if not isinstance(sites, dict) or not sites:
        raise StudyError("It has no [sites]. Add an empty table for each, such as [sites.north].")
    if "analysts" in table:
        raise StudyError(
            "It already has [analysts]. Start it with `veilsum coordinator`, or remove that table."
        )
    parties = [_Party("site", name, "") for name in sites]
    parties += [_Party("analyst", name, "") for name in analyst_names]
    if "enclave" in table:
        parties.append(_Party("enclave", "enclave", ""))
    names: set[str] = set()
    for party in parties:
        check_name(party.name)
        if party.name.casefold() in names:
            raise StudyError(f"Two parties are named {party.name!r}. Give each its own name.")
        names.add(party.name.casefold())
    return parties


def _build_study_text(template_text: str, url: str, certificate: str, parties: Sequence[_Party]) -> str:
    """Return the template with the parties' keys and the coordinator's address, and without the sites' data paths."""
    document = tomlkit.parse(template_text)
    analysts = tomlkit.table(is_super_table=True)
    try:
        for party in parties:
            key = f"{KEY_PREFIX}{party.key}"
            if party.role == "analyst":
                analysts[party.name] = {"key": key}
                continue
            table = document["sites"][party.name] if party.role == "site" else document["enclave"]
            table["key"] = key
            if isinstance(table.get("data"), str):  # --data replaces it, but cannot name several tables
                del table["data"]
        if "coordinator" not in document:
            document["coordinator"] = tomlkit.table()
        document["coordinator"]["url"] = url
        document["coordinator"]["certificate"] = tomlkit.string(f"\n{certificate}", multiline=True)
    except TypeError, AttributeError, ValueError:
        raise StudyError("Each site, [enclave] and [coordinator] must be a table.") from None
    document["analysts"] = analysts
    return tomlkit.dumps(document)


def _copy_public_files(config: StudyConfig, directory: Path) -> None:
    """Copy the public tables and network factories under `config.directory` to the same paths under `directory`."""
    paths = [table.path for table in config.source.public_tables]
    paths += [factory.path for factory in config.networks.values()]
    for path in paths:
        if path.is_relative_to(config.directory) and ".." not in path.parts and path.is_file():
            copy_path = directory / path.relative_to(config.directory)
            if not copy_path.exists():
                copy_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy_path)


def _compute_secret_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _replace_file(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f"{path.name}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
