"""The HTTPS transport of a deployment. Only the coordinator listens; sites, the enclave and analysts connect to it."""
