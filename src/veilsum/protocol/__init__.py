"""The site, the coordinator and the enclave, as message handlers with no network I/O. See docs/protocol.md."""
