"""A loopback mock of AMD's key distribution service and of a cache of Intel's collateral."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote

from tests.attestation.evidence_builders import get_chip_id


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        status, body, headers = self.server.responses.get(self.path.partition("?")[0], (404, b"", {}))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, quote(str(value)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockVendorServer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses = {}
        self.requested_paths = []

    def publish_endorsements(self, authority):
        files = authority.get_evidence(bytes(64)).files
        build_responses = _build_amd_responses if authority.platform == "sev-snp" else _build_intel_responses
        self.responses = build_responses(authority, files)


@contextlib.contextmanager
def run_vendor_server():
    with MockVendorServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def _build_amd_responses(authority, files):
    base_path = f"/{authority.signer}/v1/{authority.generation.title()}"
    bodies = {
        "cert_chain": files.get("ask.pem", files.get("asvk.pem")) + files["ark.pem"],
        "crl": files["crl.der"],
        get_chip_id(authority.generation).hex(): files.get("vcek.der"),
    }
    return {f"{base_path}/{name}": (200, body, {}) for name, body in bodies.items() if body}


def _build_intel_responses(authority, files):
    collateral = json.loads(files["collateral.json"])
    sgx_path = "/sgx/certification/v4"
    platform_path = f"/{authority.platform}/certification/v4"

    def build_signed_response(json_key, name, header):
        body = f'{{"{json_key}":{collateral[name]},"signature":"{collateral[f"{name}_signature"]}"}}'
        return 200, body.encode(), {header: collateral[f"{name}_issuer_chain"]}

    crl_headers = {"SGX-PCK-CRL-Issuer-Chain": collateral["pck_crl_issuer_chain"]}
    return {
        f"{sgx_path}/pckcrl": (200, bytes.fromhex(collateral["pck_crl"]), crl_headers),
        f"{sgx_path}/rootcacrl": (200, collateral["root_ca_crl"].encode(), {}),
        f"{platform_path}/tcb": build_signed_response("tcbInfo", "tcb_info", "TCB-Info-Issuer-Chain"),
        f"{platform_path}/qe/identity": build_signed_response(
            "enclaveIdentity", "qe_identity", "SGX-Enclave-Identity-Issuer-Chain"
        ),
    }
