"""Skips this directory's tests without importing them if PyTorch is not installed."""

import importlib.util

import pytest

from tests.conftest import require_torch


class SkippedTorchModule(pytest.Module):
    def collect(self):
        require_torch()


def pytest_pycollect_makemodule(module_path, parent):
    if importlib.util.find_spec("torch") is None:
        return SkippedTorchModule.from_parent(parent, path=module_path)
    return None
