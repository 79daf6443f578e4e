"""Running `snapshot-io` in this process."""

import json

import pytest
from click.testing import CliRunner

from snapshot_io._cli.commands import main


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def as_json(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status), parse_constant=pytest.fail)
