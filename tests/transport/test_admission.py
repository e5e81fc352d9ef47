"""The scope of a login. These tests open no connection."""

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tests import deployments, studies
from veilsum.analyses import registry
from veilsum.transport import api, credentials
from veilsum.transport.admission import AdmissionController


def authenticate_party(controller, credential):
    request = Request({"type": "http", "headers": [(b"authorization", credential.encode())]})
    with controller.admit_request(request) as party:
        return party.name


@pytest.mark.parametrize(
    ("old", "new"), [('name = "t"', 'name = "u"'), ("127.0.0.1", "localhost")], ids=["study", "address"]
)
def test_login_statement_binds_study_name_and_url(tmp_path, old, new):
    """Otherwise one coordinator could relay another's challenge, and log in there with the signature."""
    path = deployments.write_deployment(tmp_path)
    original_statement = api.build_login_statement(registry.load_study_config(path), "challenge")
    studies.replace_in_file(path, old, new)
    assert api.build_login_statement(registry.load_study_config(path), "challenge") != original_statement


def test_credential_is_invalid_after_coordinator_restart(tmp_path):
    path = deployments.write_deployment(tmp_path)
    config = registry.load_study_config(path)
    private_key = credentials.load_identity_key(path.with_name("analyst.key"))
    controller = AdmissionController(config, connection_limiter=None)
    with pytest.raises(HTTPException) as caught:
        authenticate_party(controller, "")
    challenge = caught.value.headers[api.CHALLENGE_HEADER]
    signature = private_key.sign(api.build_login_statement(config, challenge))
    credential = f"Veilsum {credentials.get_public_key(private_key).hex()} {signature.hex()}"
    assert authenticate_party(controller, credential) == "ana"
    with pytest.raises(HTTPException, match="401"):
        authenticate_party(AdmissionController(config, connection_limiter=None), credential)
