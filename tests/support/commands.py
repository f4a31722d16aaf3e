"""The fedloom command, run in the test's own process."""

from fedloom.cli.main import parse


def command(*words):
    """Run a command with these arguments. An error is raised, and not turned into a status."""
    module, values, arguments = parse(list(map(str, words)))
    module.main(values, arguments)


def printed(capsys, *words):
    """Run a command, and return what it prints, as `out` and `err`."""
    capsys.readouterr()
    command(*words)
    return capsys.readouterr()
