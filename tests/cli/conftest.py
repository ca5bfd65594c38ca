import json
from typing import NamedTuple

import pytest

from hal.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def hal_command(capsys, monkeypatch, acme, install):
    """Run `hal`, with the plugin `acme` installed as the test has built it."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    install("acme", acme.plugin)
    return lambda line: Outcome(main(line.split()), *capsys.readouterr())
