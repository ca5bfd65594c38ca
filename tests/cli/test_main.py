import pytest

import hal


def test_python_dash_m_runs_the_command_line(fresh_python):
    assert fresh_python("-m", "hal", "--version").strip() == f"hal {hal.__version__}"


def test_the_help_describes_each_subcommand(hal_command, capsys):
    with pytest.raises(SystemExit, match="0"):
        hal_command("--help")
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("conformance", "Show the backends", "Time each kernel"))


def test_a_subcommand_is_required(hal_command):
    with pytest.raises(SystemExit, match="2"):
        hal_command("")


def test_an_error_is_one_message_and_no_traceback(hal_command, monkeypatch):
    monkeypatch.setenv("HAL_KERNELS", "[bold]")
    message = "hal info: error: HAL_KERNELS must look like 'topk=per_row,...', got the entry '[bold]'\n"
    assert hal_command("info") == (2, "", message)
