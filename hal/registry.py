"""Finding the `Backend` for a name or a device."""

import contextlib
import copyreg
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping

import torch

from hal.backend import Backend
from hal.compile import handles
from hal.errors import BackendUnavailable, InvalidInput
from hal.kernels.declarations import Kernel, Platform, Preference, ask
from hal.kernels.settings import Settings, read_settings
from hal.model.spec import ModelSpec
from hal.plugins import PluginFailure, Plugins, Source, installed
from hal.warmup.records import WarmupReport
from hal.warmup.run import WarmupRunner

WORKSPACE_BYTES = 512 << 20


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    reason: str | None
    """What is missing, if it is not available."""
    kernels: tuple[Kernel, ...]
    caveat: str | None = None
    warms_up: bool = False
    """Whether one of its plugins implements the hook `warmup`."""


class Registry:
    """The backends of the installed plugins, and of `extra`: plugins by name, which need not be installed."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        given: list[Source] = [(name, functools.partial(extra.get, name)) for name in extra] if extra else []
        self._plugins = Plugins([*installed(), *given])
        self._backends: dict[tuple[object, object, Settings], Backend] = {}

    @property
    def failures(self) -> tuple[PluginFailure, ...]:
        """The plugins that did not load, and why."""
        return tuple(self._plugins.failures)

    def list_backends(self) -> list[BackendInfo]:
        """List this registry's backends, as `hal.list_backends` does."""
        return [self._describe(platform) for platform in self._by_preference()]

    def get_backend(
        self,
        which: str | torch.device | None = None,
        *,
        strict: bool = False,
        workspace_bytes: int = WORKSPACE_BYTES,
        device: str | torch.device | None = None,
    ) -> Backend:
        """Return one of this registry's backends, as `hal.get_backend` does."""
        if not isinstance(which, str | torch.device | None):
            raise InvalidInput(f"which must be a backend's name, a torch.device or None, got {which!r}")
        if not isinstance(device, str | torch.device | None):
            raise InvalidInput(f"device must be a torch.device, its name or None, got {device!r}")
        settings = read_settings(strict, workspace_bytes)
        if (key := (which, device, settings)) not in self._backends:
            self._check_forced(settings)
            platform, own = self._find(device if which is None else which)
            where = own if device is None or device == own else _requested_device(platform, device)
            reference = [kernel for kernel in self._kernels("reference") if kernel.name == "torch"]
            kernels, warmups = self._kernels(platform.name), self._plugins.warmups[platform.name]
            self._backends[key] = Backend(platform, where, kernels, reference, settings, warmups)
        return self._backends[key]

    def precompile(
        self,
        spec: ModelSpec,
        arch: str,
        *,
        backend: str = "cuda",
        cache_dir: str | os.PathLike[str] | None = None,
        jobs: int | None = None,
        progress: bool = True,
        workspace_bytes: int = WORKSPACE_BYTES,
    ) -> WarmupReport:
        """Fill the disk cache as `Backend.warmup` would on a device of `arch`, which this machine need not have."""
        if backend not in self._plugins.platforms:
            raise self._unknown_backend(backend)
        if not isinstance(arch, str):
            raise InvalidInput(f"arch must be a name such as 'sm90', got {arch!r}")
        self._check_forced(settings := read_settings(False, workspace_bytes))
        platform, hooks = self._plugins.platforms[backend], self._plugins.warmups[backend]
        runner = WarmupRunner(platform, self._kernels(backend), hooks, settings)
        return runner.run(spec, arch=arch, cache_dir=cache_dir, jobs=jobs, progress=progress)

    def _find(self, which: str | torch.device | None) -> tuple[Platform, torch.device]:
        device, platforms = None, self._by_preference()
        if which is None:
            candidates = [platform for platform in platforms if platform.preference > Preference.BY_NAME]
        elif isinstance(which, str) and which in self._plugins.platforms:
            candidates = [self._plugins.platforms[which]]
        else:
            device = self._device(which)
            automatic = [platform for platform in platforms if platform.preference > Preference.BY_NAME]
            candidates = [platform for platform in automatic if platform.device_type == device.type]
            if device.type == "cpu" or not candidates:
                candidates += [platform for platform in automatic if platform.device_type is None]

        reasons = []
        for platform in candidates:
            info = self._describe(platform)
            if info.available:
                return platform, _check_present(device, platform) if device else torch.device(
                    platform.device_type or "cpu"
                )
            reasons.append(f"backend {info.name} is not available: {info.reason}")
        raise BackendUnavailable("\n".join([*reasons, *self._load_errors()]))

    def _device(self, which: str | torch.device) -> torch.device:
        try:
            return torch.device(which)
        except RuntimeError:
            raise self._unknown_backend(which) from None

    def _unknown_backend(self, which: object) -> BackendUnavailable:
        message = f"there is no backend {which!r}: install its plugin, or take one of {list(self._plugins.platforms)}"
        return BackendUnavailable("\n".join([message, *self._load_errors()]))

    def _load_errors(self) -> list[str]:
        return [f"plugin {failure.plugin} did not load: {failure.reason}" for failure in self.failures]

    def _check_forced(self, settings: Settings) -> None:
        known = sorted({f"{op}={name}" for _, op, name in self._plugins.kernels})
        for op, name in settings.forced:
            if f"{op}={name}" not in known:
                raise InvalidInput(f"HAL_KERNELS must list some of {known}, got '{op}={name}'")

    def _by_preference(self) -> list[Platform]:
        return sorted(self._plugins.platforms.values(), key=lambda platform: -platform.preference)

    def _kernels(self, backend: str) -> tuple[Kernel, ...]:
        return tuple(kernel for kernel in self._plugins.kernels.values() if kernel.backend == backend)

    def _describe(self, platform: Platform) -> BackendInfo:
        missing = ask(platform.missing) or _unknown_to_torch(platform.device_type or "cpu")
        reason, warms_up = "; ".join(missing) or None, bool(self._plugins.warmups[platform.name])
        return BackendInfo(platform.name, not missing, reason, self._kernels(platform.name), platform.caveat, warms_up)


def _unknown_to_torch(device_type: str) -> list[str]:
    try:
        torch.device(device_type)
    except RuntimeError:
        return [f"torch knows no device type {device_type!r}: import the extension that adds it"]
    return []


def _requested_device(platform: Platform, name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InvalidInput(f"device must name a device, such as 'cuda:1', got {name!r}") from None
    if platform.device_type not in (None, device.type):
        raise InvalidInput(f"device must be of type {platform.device_type} for backend {platform.name}, got {device}")
    return _check_present(device, platform)


def _check_present(device: torch.device, platform: Platform) -> torch.device:
    if device.type in ("cpu", "meta") or platform.execution != "native":
        return device
    count = getattr(getattr(torch, device.type, None), "device_count", int)()
    if (device.index or 0) >= count:
        raise BackendUnavailable(f"there is no device {device}: torch sees {count} of that type")
    return device


@functools.cache
def default_registry() -> Registry:
    """Return the registry behind `get_backend` and `list_backends`. Plugins load on its first use."""
    return Registry()


def get_backend(
    which: str | torch.device | None = None,
    *,
    strict: bool = False,
    workspace_bytes: int = WORKSPACE_BYTES,
    device: str | torch.device | None = None,
) -> Backend:
    """Return the backend of that name, or for that device, or else the best one present.

    Args:
        strict: If all the backend's kernels decline a call, raise `hal.Unsupported` instead of running the reference.
        workspace_bytes: The bound on a call's temporary memory.
        device: Where a backend that is asked for by name allocates and warms up, such as `"cuda:1"`.
    """
    return default_registry().get_backend(which, strict=strict, workspace_bytes=workspace_bytes, device=device)


def restore_backend(name: str, strict: bool, workspace_bytes: int, device: torch.device) -> Backend:
    """Return the backend that a pickle names. Where `device` is absent, the backend allocates on its usual one."""
    backend = get_backend(name, strict=strict, workspace_bytes=workspace_bytes)
    if backend.device != device:
        with contextlib.suppress(BackendUnavailable):
            return get_backend(name, strict=strict, workspace_bytes=workspace_bytes, device=device)
    return backend


def list_backends() -> list[BackendInfo]:
    """Return every backend, the most preferred first. This starts no device context and imports no compiler."""
    return default_registry().list_backends()


def _reduce(backend: Backend) -> tuple[Callable[..., Backend], tuple[str, bool, int, torch.device]]:
    """Pickle a backend by its name, so that a model which holds one can be saved."""
    return restore_backend, (backend.name, backend.strict, backend.workspace_bytes, backend.device)


copyreg.pickle(Backend, _reduce)
handles.set_backend_factory(get_backend)
