"""The sources of a party's PyTorch module: a factory in its own study file, or the caller in its own process.

Claim: no message can add to either source, so no other party chooses the code that runs here.
"""

import contextlib
import contextvars
import hashlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from veilsum.config.schema import NetworkFactory
from veilsum.errors import InputError, QueryError, StudyError, describe_missing_extra

if TYPE_CHECKING:
    from torch import nn

PACKAGE_PREFIXES = (str(Path(__file__).parents[2]),)  # so that a warning names the caller's line

LossFunction = Callable[[Any, Any], Any]


class LocalOptions(NamedTuple):
    """The arguments of a Python call that apply only in the caller's process, and never travel in a request."""

    digest: str | None = None  # identifies `module`, `loss` and the two factories
    module: "nn.Module | None" = None
    loss: LossFunction | None = None
    create_optimizer: Callable[[Any], Any] | None = None
    create_scheduler: Callable[[Any], Any] | None = None
    device: str | None = None
    checkpoint_path: Path | None = None
    has_ledger: bool = True  # if not, `checkpoint_path` is the only record of the completed steps


_local_options: contextvars.ContextVar[LocalOptions | None] = contextvars.ContextVar("options", default=None)


def require_torch_extra() -> None:
    """Raise `InputError` with installation instructions if PyTorch is not installed."""
    if not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise InputError(describe_missing_extra("A neural network", "torch"))


@contextlib.contextmanager
def use_local_options(options: LocalOptions) -> Iterator[None]:
    """Make the caller's `options` available to the parties in this thread only."""
    token = _local_options.set(options)
    try:
        yield
    finally:
        _local_options.reset(token)


def get_local_options() -> LocalOptions:
    return _local_options.get() or LocalOptions()


def get_device_name(networks: Mapping[str, NetworkFactory], key: str) -> str:
    """Return the device that the caller chose, or else the one in this party's study file for the network `key`."""
    declared_devices = (factory.device for factory in networks.values() if factory.fingerprint == key)
    return get_local_options().device or next(declared_devices, "cpu")


def resolve_module(
    networks: Mapping[str, NetworkFactory], key: str
) -> tuple["nn.Module", LossFunction | None]:
    """Return the module whose local digest or factory fingerprint is `key`, and its loss if it was given one."""
    local = get_local_options()
    if local.module is not None and local.digest == key:
        return local.module, local.loss
    for factory in networks.values():
        if factory.fingerprint == key:
            return build_module(factory), None
    raise QueryError("The study does not list this network. Add its factory and hash under [networks].")


def build_module(factory: NetworkFactory) -> "nn.Module":
    """Execute exactly the bytes that were hashed, and return the module that the factory function builds.

    The fixed seed makes frozen weights, which are never sent, identical at every party.
    """
    require_torch_extra()
    import torch

    source = _read_verified_source(factory)
    factory_name = f"{factory.path.name}:{factory.function}"
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = call_source_function(source, factory.path, factory.function)
    except Exception as error:
        raise StudyError(f"{factory_name} failed with {error!r:.300}.") from error
    if not isinstance(module, torch.nn.Module):
        raise StudyError(f"{factory_name} must return a torch.nn.Module.")
    return module


def call_source_function(source: bytes, path: Path, function_name: str) -> Any:
    """Execute `source`, which was read from `path`, as a module, and return the result of one of its functions."""
    python_module = types.ModuleType(f"_veilsum_{hashlib.sha256(source).hexdigest()}")
    python_module.__file__ = str(path)
    sys.modules[python_module.__name__] = python_module
    exec(compile(source, path.name, "exec", dont_inherit=True), python_module.__dict__)
    return getattr(python_module, function_name)()


def _read_verified_source(factory: NetworkFactory) -> bytes:
    """Return the factory's source, or raise `StudyError` if its SHA-256 is not the one in the study file."""
    try:
        source = factory.path.read_bytes()
    except OSError as error:
        raise StudyError(
            f"The factory {factory.path.name} cannot be opened: {error.strerror}. "
            "Install it at the path in the study file."
        ) from None
    actual_hash = hashlib.sha256(source).hexdigest()
    if actual_hash != factory.sha256:
        raise StudyError(
            f"The factory {factory.path.name} has the hash {actual_hash}, not the one in the study, so it was not "
            "run. Install the agreed file, or agree on the new hash."
        )
    return source
