"""Aggregates for training PyTorch modules. docs/neural-networks.md gives the privacy argument.

`updates`, `arrays`, `datasets` and `factories` can be imported without PyTorch. All modules here are valid Python
3.12, because they also run on GPU images.
"""
