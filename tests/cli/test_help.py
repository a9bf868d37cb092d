import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from rrlab.cli.app import app
from rrlab.cli.help import COMMAND_GROUPS

ROOT_COMMAND = get_command(app)
WIDTH = 80


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(WIDTH))


def get_help(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--help"], prog_name="rrlab", terminal_width=WIDTH - 2)
    assert result.exit_code == 0
    return result.output


def test_every_command_is_in_exactly_one_group():
    assert sorted(name for names in COMMAND_GROUPS.values() for name in names) == sorted(ROOT_COMMAND.commands)


def test_command_list_has_each_whole_summary_on_one_line():
    lines = [" ".join(line.split()) for line in get_help().splitlines()]
    for name, command in ROOT_COMMAND.commands.items():
        assert f"{name} {command.help.splitlines()[0]}" in lines


@pytest.mark.parametrize("name", ROOT_COMMAND.commands)
def test_command_help_fits_and_its_examples_parse(name):
    help_text = get_help(name)
    assert max(map(len, help_text.splitlines())) <= WIDTH
    examples = help_text.partition("Examples:\n")[2].replace("\\\n", "").splitlines()
    assert examples
    for example in examples:
        program, command_name, *arguments = shlex.split(example)
        assert (program, command_name) == ("rrlab", name)
        ROOT_COMMAND.commands[name].make_context(name, arguments)  # Raises a usage error; runs nothing.
