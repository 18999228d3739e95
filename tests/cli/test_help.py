"""What a new user meets first: the help, and the messages for common slips."""

import shlex

import pytest

import ivalue
from ivalue import cli

COMMANDS = list(cli._COMMANDS)


def failure(capsys, *arguments):
    try:
        status = cli.main(arguments)
    except SystemExit as exit:
        status = exit.code
    return status, capsys.readouterr().err


def test_no_arguments_list_the_commands(capsys):
    status, text = failure(capsys)
    assert status == 2 and all(name in text for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_the_help_parse(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    examples = [shlex.split(line)[1:] for line in lines if line.startswith("  ivalue ")]
    assert examples
    for example in examples:
        assert cli._parser([command]).parse_args(example).command == command


@pytest.mark.parametrize(
    ("line", "status", "ending"),
    [
        ("inspect a.pt --limit depth", 2, "--limit: expected NAME=N, got 'depth'"),
        ("export a.pt a.onnx --dynamic batch", 2, "such as x:0 or x:0=batch, got 'batch'"),
        ("export a.pt a.onnx --dynamic 0", 2, "such as x:0 or x:0=batch, got '0'"),
        ("inspect a.pt b.pt", 1, "ivalue inspect: b.pt does not exist"),
        ("convert a.pt a.onnx", 2, "export writes a model as ONNX"),
        ("convert a.pt nowhere/b.pt", 1, "b.pt: No such file or directory"),
    ],
)
def test_messages(line, status, ending, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ivalue.save({"step": 1}, "a.pt")
    found, text = failure(capsys, *line.split())
    assert found == status and text.endswith(ending + "\n"), text
