"""Finding plugins, and loading them so that a broken one harms no other."""

import collections
import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pluggy
import torch

from hal import hookspecs
from hal.errors import summarize
from hal.kernels.declarations import CONTRACT_VERSION, Kernel, Platform
from hal.ops import OPERATIONS
from hal.warmup.run import Hook

# Listed here and not as entry points, so that a bare copy of the tree works.
BUILT_IN = ("hal_reference", "hal_cuda", "hal_npu")
COMPARER = "hal_conformance.compare.plugin"

Source = tuple[str, Callable[[], object]]
"""A plugin's name, and the function that imports it."""

Rule = tuple[str, Callable[[Any], bool]]
"""What a field must be, in words and as a test."""

NAME: Rule = "a string that is not empty", lambda value: isinstance(value, str) and value != ""
TEXT: Rule = "a string or None", lambda value: isinstance(value, str | None)
FUNCTION: Rule = "a function", callable
OPTIONAL_FUNCTION: Rule = "a function or None", lambda value: value is None or callable(value)
PLATFORM_FIELDS: dict[str, Rule] = {
    "name": NAME,
    "device_type": TEXT,
    "caveat": TEXT,
    "preference": ("a number", lambda value: isinstance(value, int | float)),
    "execution": ("native, interpreted or simulated", lambda value: value in ("native", "interpreted", "simulated")),
    **dict.fromkeys(["missing", "device_name", "versions", "advice", "is_capturing"], FUNCTION),
}
KERNEL_FIELDS: dict[str, Rule] = {
    "name": NAME,
    "backend": NAME,
    "preference": ("a number or a function", lambda value: isinstance(value, int | float) or callable(value)),
    **dict.fromkeys(["requires", "declines", "slow_start"], FUNCTION),
    **dict.fromkeys(["max_keys", "only_by_name"], OPTIONAL_FUNCTION),
}


@dataclasses.dataclass(frozen=True)
class PluginFailure:
    plugin: str
    reason: str


def installed() -> Iterator[Source]:
    """Yield the built-in plugins, then those of the entry-point group `hal` in order of name."""
    for name in BUILT_IN:
        yield name, functools.partial(importlib.import_module, name)
    for entry in sorted(importlib.metadata.entry_points(group="hal"), key=lambda entry: entry.name):
        yield entry.name, entry.load


@functools.cache
def comparer() -> pluggy.HookCaller:
    """Return the hook `hal_compare`. Its plugin brings the suite's oracles, so it is loaded on first use."""
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(hookspecs)
    manager.register(importlib.import_module(COMPARER))
    return manager.hook.hal_compare


class Plugins:
    """The backends, kernels and warmup hooks of all plugins. A plugin with any error contributes nothing."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.platforms: dict[str, Platform] = {}
        self.kernels: dict[tuple[str, str, str], Kernel] = {}  # by backend, operation and name
        self.warmups: dict[str, list[Hook]] = collections.defaultdict(list)  # by backend
        self.failures: list[PluginFailure] = []
        kernels_by_plugin: dict[str, list[Kernel]] = {}
        for name, load in sources:
            try:
                kernels_by_plugin[name] = kernels_by_plugin.get(name, []) + self._add(name, load())
            except (Exception, SystemExit) as error:
                self.failures.append(PluginFailure(name, summarize(error)))
        for name, kernels in kernels_by_plugin.items():
            for backend in sorted({kernel.backend for kernel in kernels} - self.platforms.keys()):
                reason = f"has kernels for backend {backend!r}, which no plugin adds (all else of it is in use)"
                self.failures.append(PluginFailure(name, reason))

    def _add(self, name: str, plugin: object) -> list[Kernel]:
        needed = getattr(plugin, "HAL_CONTRACT", 1)
        if not isinstance(needed, int):
            raise TypeError(f"HAL_CONTRACT must be a whole number, got {needed!r}")
        if needed > CONTRACT_VERSION:
            raise ValueError(
                f"needs contract version {needed}, but this hal has {CONTRACT_VERSION}: upgrade kernel-hal"
            )
        manager = pluggy.PluginManager("hal")
        manager.add_hookspecs(hookspecs)
        manager.register(plugin, name)
        manager.check_pending()

        platforms = dict(self.platforms)
        for platform in manager.hook.hal_backend():
            if not isinstance(platform, Platform):
                raise TypeError(f"hal_backend must return a hal.Platform, got {type(platform).__name__}")
            _check_fields(platform, "its hal.Platform")
            if platforms.setdefault(platform.name, platform) is not platform:
                raise ValueError(f"there already is a backend named {platform.name!r}")
        kernels, own = dict(self.kernels), list(_kernels(manager, plugin))
        if not own and platforms == self.platforms:
            raise ValueError("declares neither a backend nor a kernel; does it ask hal for a backend while importing?")
        for kernel in own:
            if kernels.setdefault((kernel.backend, kernel.op, kernel.name), kernel) is not kernel:
                raise ValueError(f"backend {kernel.backend} already has a {kernel.op} kernel named {kernel.name!r}")
        backends = (platforms.keys() - self.platforms.keys()) | {kernel.backend for kernel in own}
        for backend, warmup in itertools.product(backends, list(_functions(manager.hook.warmup))):
            self.warmups[backend].append(Hook(warmup, [kernel for kernel in own if kernel.backend == backend]))
        self.platforms, self.kernels = platforms, kernels
        return own


def _functions(hook: pluggy.HookCaller) -> Iterator[Any]:
    """Yield a hook's implementations as pluggy holds them: bound methods, if the plugin is an object."""
    for function in (implementation.function for implementation in hook.get_hookimpls()):
        if list(inspect.signature(function).parameters) != ["call"]:
            raise TypeError(f"{function.__name__} must take one argument, `call`, got {inspect.signature(function)}")
        yield function


def _kernels(manager: pluggy.PluginManager, plugin: object) -> Iterator[Kernel]:
    for hook in dict.fromkeys(manager.get_hookcallers(plugin) or ()):
        for function in _functions(hook) if hook.name in OPERATIONS else ():
            if not hasattr(function, "hal_kernel"):
                raise TypeError(f"{function.__name__} implements {hook.name}, so it must be declared with @hal.kernel")
            _check_fields(function.hal_kernel, function.__name__)
            if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"{function.__name__} must do its work when it is called, without yield or async")
            known = OPERATIONS[hook.name].options
            if unknown := sorted(function.hal_kernel.options.difference(known)):
                raise ValueError(f"the options of {function.__name__} must be among {list(known)}, got {unknown}")
            yield dataclasses.replace(
                function.hal_kernel, function=function, requires=_cached_requires(function.hal_kernel)
            )


def _check_fields(declared: Platform | Kernel, whose: str) -> None:
    """Check the fields that are read for all plugins at once, where one bad value would break the other plugins."""
    for field, (expected, allowed) in (KERNEL_FIELDS if isinstance(declared, Kernel) else PLATFORM_FIELDS).items():
        if not allowed(value := getattr(declared, field)):
            raise TypeError(f"the {field} of {whose} must be {expected}, got {value!r}")


def _cached_requires(kernel: Kernel) -> Callable[[torch.device], list[str]]:
    """Cache a kernel's `requires` per device, except for meta, which stands for a different device in each warmup."""
    remembered = functools.cache(kernel.unavailable)
    return lambda device: kernel.unavailable(device) if device.type == "meta" else remembered(device)
