"""The errors of `hal`. Each is raised before anything is written."""


class Error(Exception):
    """The base of every error that `hal` raises."""


class InvalidInput(Error, ValueError):
    """An argument breaks the contract. The message names it, what it was and what is allowed."""


class Unsupported(Error):
    """The call is valid, but the kernel asked for, or every kernel of a strict backend, declines it."""


class BackendUnavailable(Error):
    """The backend cannot run on this machine. The message says what is missing and how to get it."""


class CompileAfterWarmup(Error):
    """A call inside `Backend.frozen` needs a compilation. The message names the kernel and the argument at fault."""


def summarize(error: BaseException) -> str:
    """An exception from a plugin, as a reason that can be shown later."""
    return f"{type(error).__name__}: {error}"
