"""The Python in the README and the docs runs as written."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, monkeypatch):
    for library in ("GLOO", "NCCL"):  # a process group stays on the loopback interface
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    names = {"__name__": "example"}
    exec(BLOCKS[name], names)
    assert "hal" in names
