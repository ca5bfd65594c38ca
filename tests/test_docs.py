"""The README and the docs hold: their Python runs, their commands run or parse, and their links lead somewhere."""

import argparse
import fnmatch
import importlib.util
import itertools
import os
import re
import runpy
import shlex
import sys
import tomllib
import warnings
from pathlib import Path

import pytest

import hal
from hal import cli
from hal_conformance.plan import CASES

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(*languages):
    """The page, the first line's number and the text of each."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in FENCED.finditer(text):
            if block[1] in languages:
                yield page, text.count("\n", 0, block.start(2)) + 1, block[2]


def programs():
    """A block that does not begin with an import continues the one before it. Lines keep their numbers."""
    found = []
    for page, line, code in blocks("python"):
        if code.startswith(("import ", "from ")) or not found or found[-1][0] != page:
            found.append([page, line, ""])
        found[-1][2] += "\n" * (line - 1 - found[-1][2].count("\n")) + code
    return [pytest.param(page, code, id=f"{page.name}:{line}") for page, line, code in found]


def commands():
    """The page, the line's number and the words of each, without the variables that it sets."""
    for page, first, code in blocks("sh", "dockerfile"):
        for line, text in enumerate(code.replace("\\\n", "").splitlines(), first):
            for command in text.removeprefix("RUN ").split(" && "):
                words = list(itertools.dropwhile(lambda word: "=" in word, shlex.split(command, comments=True)))
                if words and re.fullmatch(r"hal|python|pytest|pip|(scripts|\.ci)/.+", words[0]):
                    yield page, line, words


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(("page", "code"), programs())
def test_the_python_runs(page, code, monkeypatch, tmp_path):
    if "torch.npu" in code and importlib.util.find_spec("torch_npu") is None:
        pytest.skip("needs an NPU, or scripts/simulate-npu")
    if "from_pretrained" in code:
        pytest.importorskip("transformers")
    for library in ("GLOO", "NCCL"):  # a process group stays on the loopback interface
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page, "exec"), {"__name__": "example"})
    except OSError as error:
        if "from_pretrained" not in code:
            raise
        pytest.skip(f"the model is neither cached nor in reach: {error}")


class Parsed(BaseException):
    """Ends a program once it has accepted its arguments."""


@pytest.fixture
def parse(monkeypatch):
    """What a program makes of its command line, given as to `python`."""

    def stopping(real):
        def stop(*args, **kwargs):
            raise Parsed(real(*args, **kwargs))

        return stop

    def parse(*words):
        run, words = (runpy.run_module, words[1:]) if words[0] == "-m" else (runpy.run_path, words)
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)  # other tests import it
        with monkeypatch.context() as patch, pytest.raises(Parsed) as parsed:
            for name in ("parse_args", "parse_intermixed_args"):
                patch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
            patch.setattr(sys, "argv", list(words))
            run(words[0], run_name="__main__")
        return parsed.value.args[0]

    monkeypatch.chdir(ROOT)
    return parse


@pytest.mark.parametrize("words", [pytest.param(words, id=f"{page.name}:{line}") for page, line, words in commands()])
def test_the_command_is_understood(words, parse):
    """Many need a GPU or minutes, so here they stop after their own parser."""
    program, *arguments = words
    if "/" in program:
        assert os.access(ROOT / program, os.X_OK)
    match [program, *arguments]:
        case ["pip", *_]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", " ".join(re.findall(r"\[(.+?)\]", " ".join(arguments))))) <= set(extras)
        case ["scripts/simulate-npu", _, "-m", "pytest", *paths]:
            assert all((ROOT / path).exists() for path in paths if "/" in path)
        case ["pytest", "--pyargs", package, *_]:
            assert importlib.util.find_spec(f"{package}.test_cases")
        case ["scripts/simulate-npu", _, *rest] | ["python", *rest]:
            names_real_cases(parse(*rest))
        case ["scripts/conformance", *rest]:
            names_real_cases(parse("-m", "hal", "conformance", *rest))
        case ["hal", *rest]:
            names_real_cases(parse("-m", "hal", *rest))


def names_real_cases(args):
    if getattr(args, "command", None) == "conformance":
        names = [case.name for op in args.op or CASES for case in CASES[op]]
        assert all(fnmatch.filter(names, f"*{pattern}*") for pattern in args.case or [])


def is_cheap(words):
    """Whether it takes a CPU only seconds, and needs no network. scripts/test-install runs the whole suite."""
    match words:
        case ["hal", *arguments] if {"cuda", "npu", "--arch"} & set(arguments):
            return False
        case ["hal", "conformance", *arguments]:
            return bool({"--backend", "--case"} & set(arguments))
        case ["hal", *_] | ["pip", "install", "--editable", _]:
            return True
    return False


@pytest.fixture
def editable_install(install, monkeypatch):
    """Stands in for `pip install --editable`, which would fetch a build backend and change this environment."""
    modules = []

    def editable_install(folder):
        [(name, module)] = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"][
            "hal"
        ].items()
        modules.append(module)
        monkeypatch.syspath_prepend(folder / "src")
        install(name, importlib.import_module(module))

    yield editable_install
    for name in list(sys.modules):  # `install` removes the package itself
        if name.rpartition(".")[0] in modules:
            del sys.modules[name]


@pytest.fixture
def readers_folder(acme, scores, tmp_path, monkeypatch):
    """The current folder, with the files that the pages take their reader to have."""
    (folder := tmp_path / "reader").mkdir()
    monkeypatch.chdir(folder)
    (folder / "known-failures.txt").touch()
    acme.kernel("wrong", lambda call: call.out.zero_())
    with pytest.raises(hal.Mismatch) as mismatch, hal.checked(compare=True, directory=folder):
        acme.backend().topk(scores, 2)
    mismatch.value.path.rename("hal-topk-x1y2z3.zip")
    return folder


@pytest.mark.parametrize(
    "page", dict.fromkeys(page for page, _, words in commands() if is_cheap(words)), ids=lambda page: page.name
)
def test_the_cheap_commands_run_in_their_order(page, readers_folder, editable_install, without_workers):
    if hal.get_backend().name != "reference":
        pytest.skip("on an accelerator they would compile its kernels")
    without_workers(hal.default_registry)
    for program, *arguments in (words for on, _, words in commands() if on == page and is_cheap(words)):
        if program == "pip":
            editable_install(readers_folder / arguments[-1])
        else:
            assert cli.main(arguments) == 0, arguments


def test_the_toml_parses():
    assert all(tomllib.loads(code) for _, _, code in blocks("toml"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_code_escapes_under_another_name(page):
    fences = re.findall(r"^( *)```(\w+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert {indent + language for indent, language in fences} <= {"python", "sh", "dockerfile", "toml", "text", "json"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in prose(README)] == []
