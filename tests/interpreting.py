"""Python in which Triton interprets. That is settled when Triton is imported, so it takes a process of its own."""

import dataclasses
import gc
import multiprocessing
import os
import runpy
import sys


def run(arguments, environment, log):
    """As `python ARGUMENTS >LOG 2>&1`, but forked from a server that has torch imported. Returns the exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "hypothesis.strategies", "pytest"])
    process = context.Process(target=_main, args=(list(map(str, arguments)), environment, log))
    process.start()
    process.join()
    return process.exitcode


def _main(arguments, environment, log):
    gc.freeze()  # or each collection would copy the server's pages
    os.environ.clear()
    os.environ.update(environment, TRITON_INTERPRET="1")
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    speed_up()
    match arguments:
        case ["-c", code]:
            exec(code, {"__name__": "__main__"})
        case ["-m", *command]:
            sys.argv = command
            runpy.run_module(command[0], run_name="__main__")
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


def speed_up():
    """Spare this process's interpreter the work that changes no result."""
    _skip_unread_overflow_checks()
    _patch_once_per_module()


def _skip_unread_overflow_checks():
    """The interpreter repeats each integer operation in 64 bits, for an assertion that it drops unless it debugs."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_per_module():
    """The interpreter patches the language anew for every call of a device function, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang = once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)
