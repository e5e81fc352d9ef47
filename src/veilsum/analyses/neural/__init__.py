"""Neural networks, trained with DP-SGD or federated averaging. `veilsum.torch` is the public entry point."""
