"""Builders for each vendor's evidence. They follow the published layouts and share no code with the verifier."""

import hashlib
import json
import struct
from datetime import timedelta

import cbor2
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.attestation import pki
from tests.attestation.pki import encode_der, encode_der_integer, get_credential, get_key, sign_ecdsa

CPUIDS = {"milan": (25, 1, 1), "genoa": (25, 17, 1), "turin": (26, 2, 1)}
AMD_OID_PREFIX = "1.3.6.1.4.1.3704.1."
TCB_OIDS = {"bootloader": "3.1", "tee": "3.2", "snp": "3.3", "microcode": "3.8", "fmc": "3.9"}
FMSPC = bytes.fromhex("90c06f000000")
QE_SIGNER = b"\x51" * 32
QE_VENDOR_ID = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")
SVN = 5


def get_root(root_name, forged=False):
    key_type = {"intel": "p256", "nitro": "p384"}.get(root_name, "rsa")
    common_names = {"intel": "Intel SGX Root CA", "nitro": "aws.nitro-enclaves"}
    common_name = common_names.get(root_name, f"ARK-{root_name.title()}")
    return get_credential(common_name, get_key(key_type, root_name, forged))


def get_chip_id(generation):
    return bytes(range(1, 9 if generation == "turin" else 65))


def build_snp_files(authority, report_data):
    generation = authority.generation
    is_vlek = authority.signer == "vlek"
    ark = get_root(generation, authority.forged_root)
    ask_name = f"SEV-VLEK-{generation.title()}" if is_vlek else f"SEV-{generation.title()}"
    ask = get_credential(ask_name, get_key("rsa", "ask"), ark, is_ca=authority.issuer_is_ca)
    chip_id = get_chip_id(generation)
    levels = authority.minimum_tcb | authority.tcb
    extensions = [
        (AMD_OID_PREFIX + TCB_OIDS[component], encode_der_integer(level))
        for component, level in (levels | authority.certified_tcb).items()
    ]
    if is_vlek:
        extensions.append((AMD_OID_PREFIX + "5", encode_der(0x16, b"a cloud")))
    else:
        extensions.append((AMD_OID_PREFIX + "4", chip_id))
    leaf = get_credential(
        f"SEV-{authority.signer.upper()}",
        get_key("p384", *extensions),
        ask,
        is_ca=False,
        extensions=tuple(extensions),
    )
    fields = {
        0x00: struct.pack("<IIQ", authority.version or 3, 0, 0x30000 | authority.debug << 19),
        0x34: struct.pack("<I", 1),
        0x48: struct.pack("<I", is_vlek << 2),
        0x50: report_data,
        0x90: authority.registers[0],
        0x188: bytes(3) if authority.version == 2 else bytes(CPUIDS[generation]),
        0x1A0: b"" if is_vlek else chip_id,
        **dict.fromkeys((0x38, 0x180, 0x1E0, 0x1F0), _encode_tcb(levels, generation)),
    }
    body = bytearray(0x2A0)
    for offset, value in [*fields.items(), *authority.fields.items()]:
        body[offset : offset + len(value)] = value
    signature = sign_ecdsa(leaf.key, bytes(body), 72, "little")
    return {
        "report.bin": (bytes(body) + signature).ljust(1184, b"\0"),
        f"{authority.signer}.der": leaf.der,
        "asvk.pem" if is_vlek else "ask.pem": ask.pem,
        "ark.pem": ark.pem,
        "crl.der": ark.issue_crl([ask] if authority.revoked else [], authority.validity_days),
    }


def build_nitro_files(authority, report_data):
    root = get_root("nitro", authority.forged_root)
    region = get_credential("region", get_key("p384", "region"), root, path_length=authority.path_length)
    host = get_credential("instance", get_key("p384", "instance"), region, is_ca=authority.issuer_is_ca)
    leaf = get_credential("enclave", get_key("p384", "enclave"), host, is_ca=False, days=3 / 24)
    pcrs = {index: bytes(48) for index in range(16)}
    if not authority.debug:
        pcrs |= dict(enumerate(authority.registers))
    pcrs.pop(authority.missing_register, None)
    document = {
        "module_id": "i-0123-enc0123",
        "digest": "SHA384",
        "timestamp": int(pki.NOW.timestamp() * 1000),
        "pcrs": pcrs,
        "certificate": leaf.der,
        "cabundle": [root.der, region.der, host.der],
        "public_key": None,
        "user_data": report_data,
        "nonce": None,
    }
    return sign_nitro_payload(cbor2.dumps(document | authority.fields))


def sign_nitro_payload(payload, header=None):
    protected = cbor2.dumps(header or {1: -35})
    signature = sign_ecdsa(get_key("p384", "enclave"), cbor2.dumps(["Signature1", protected, b"", payload]))
    return {"document.cbor": cbor2.dumps([protected, {}, payload, signature])}


def extract_nitro_payload(files):
    return cbor2.loads(files["document.cbor"])[2]


def build_intel_files(authority, report_data):
    root = get_root("intel", authority.forged_root)
    platform_ca = get_credential(
        "Intel SGX PCK Platform CA", get_key("p256", "platform"), root, is_ca=authority.issuer_is_ca
    )
    pck = get_credential(
        "Intel SGX PCK Certificate",
        get_key("p256", "chip"),
        platform_ca,
        is_ca=False,
        extensions=(_build_sgx_extension(),),
    )
    if authority.chip_signs_collateral:
        signer_chain = [pck, platform_ca, root]
    else:
        signer_chain = [
            get_credential("Intel SGX TCB Signing", get_key("p256", "tcb"), root, is_ca=False),
            root,
        ]
    collateral = {
        "pck_crl_issuer_chain": (platform_ca.pem + root.pem).decode(),
        "root_ca_crl": root.issue_crl().hex(),
        "pck_crl": platform_ca.issue_crl([pck] if authority.revoked else []).hex(),
    }
    for name, document in _build_collateral_documents(authority).items():
        text = json.dumps(document | authority.fields.get(name, {}), separators=(",", ":"))
        collateral[name] = text
        collateral[f"{name}_signature"] = sign_ecdsa(signer_chain[0].key, text.encode()).hex()
        collateral[f"{name}_issuer_chain"] = b"".join(credential.pem for credential in signer_chain).decode()
    return {
        "quote.bin": _build_quote(authority, report_data, pck.key, pck.pem + platform_ca.pem + root.pem),
        "collateral.json": json.dumps(collateral).encode(),
    }


def _encode_tcb(levels, generation):
    if generation == "turin":
        layout = "fmc bootloader tee snp - - - microcode"
    else:
        layout = "bootloader tee - - - - snp microcode"
    return bytes(levels.get(component, 0) for component in layout.split())


def _build_sgx_extension():
    def encode_item(oid_suffix, value):
        return encode_der(0x30, encode_der(6, bytes.fromhex("2a864886f84d010d01") + bytes(oid_suffix)), value)

    levels = [encode_item([2, index], encode_der_integer(SVN)) for index in range(1, 18)]
    tcb = encode_der(0x30, *levels, encode_item([2, 18], encode_der(4, bytes([SVN] * 16))))
    values = [
        encode_der(4, bytes(16)),
        tcb,
        encode_der(4, bytes(2)),
        encode_der(4, FMSPC),
        encode_der(0x0A, b"\0"),
    ]
    items = [encode_item([index], value) for index, value in enumerate(values, 1)]
    return "1.2.840.113741.1.13.1", encode_der(0x30, *items)


def _build_sgx_report(flags, mr_enclave, mr_signer, report_data):
    layout = "<16s32xQ8x32s32x32s96xHH60x64s"
    return struct.pack(layout, bytes([SVN] * 16), flags, mr_enclave, mr_signer, 1, SVN, report_data)


def _build_td_report(authority, report_data):
    registers = authority.registers
    if authority.missing_register is not None:
        registers[authority.missing_register] = bytes(48)
    attributes = 1 << 28 | authority.debug
    layout = "<16s104xQ8x48s144x48s48s48s48x64s"
    return struct.pack(layout, bytes([SVN, 0, SVN]), attributes, *registers, report_data)


def _build_quote(authority, report_data, pck_key, pck_chain):
    attestation_key = get_key("p256", "quoting enclave")
    public_key = attestation_key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
    qe_report = _build_sgx_report(0x11, b"", QE_SIGNER, hashlib.sha256(public_key + bytes(32)).digest())
    certification_data = (
        qe_report + sign_ecdsa(pck_key, qe_report) + struct.pack("<H32xHI", 32, 5, len(pck_chain)) + pck_chain
    )
    if authority.platform == "tdx":
        version = 4
        tee_type = 0x81
        body = _build_td_report(authority, report_data)
        certification_data = struct.pack("<HI", 6, len(certification_data)) + certification_data
    else:
        version = 3
        tee_type = 0
        body = _build_sgx_report(5 | authority.debug << 1, authority.registers[0], b"", report_data)
    signed_data = struct.pack("<HHIHH16s20x", version, 2, tee_type, SVN, SVN, QE_VENDOR_ID) + body
    signature_data = sign_ecdsa(attestation_key, signed_data) + public_key + certification_data
    return signed_data + struct.pack("<I", len(signature_data)) + signature_data


def _build_collateral_documents(authority):
    is_tdx = authority.platform == "tdx"
    issue_date = f"{pki.NOT_BEFORE:%Y-%m-%dT%H:%M:%SZ}"
    next_update = f"{pki.NOW + timedelta(authority.validity_days):%Y-%m-%dT%H:%M:%SZ}"
    metadata = {
        "issueDate": issue_date,
        "nextUpdate": next_update,
        "tcbEvaluationDataNumber": authority.evaluation_number,
    }
    tcb = {"sgxtcbcomponents": [{"svn": SVN}] * 16, "pcesvn": SVN}
    tdx_module = {}
    if is_tdx:
        tcb["tdxtcbcomponents"] = [{"svn": level} for level in (SVN, 0, SVN, *[0] * 13)]
        tdx_module["tdxModule"] = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
    return {
        "tcb_info": {
            "id": authority.platform.upper(),
            "version": 3,
            **metadata,
            **tdx_module,
            "fmspc": FMSPC.hex(),
            "pceId": "0000",
            "tcbType": 0,
            "tcbLevels": [{"tcb": tcb, "tcbDate": issue_date, "tcbStatus": authority.status}],
        },
        "qe_identity": {
            "id": "TD_QE" if is_tdx else "QE",
            "version": 2,
            **metadata,
            "miscselect": "00" * 4,
            "miscselectMask": "FF" * 4,
            "mrsigner": QE_SIGNER.hex(),
            "isvprodid": 1,
            "attributes": "11" + "00" * 15,
            "attributesMask": "FB" + "FF" * 7 + "00" * 8,
            "tcbLevels": [{"tcb": {"isvsvn": SVN}, "tcbDate": issue_date, "tcbStatus": "UpToDate"}],
        },
    }
