import json

import pytest

from rlhf.cli import main
from tests.tiny import write_rows


@pytest.fixture
def shown(capsys, tmp_path):
    """What `rlhf data` prints for a file, or for a list of rows: its rows, and its report."""

    def shown(source, *flags, status=0):
        path = write_rows(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        found, printed = main(["data", str(path), *flags]), capsys.readouterr()
        assert found == status, printed.err
        return [json.loads(line) for line in printed.out.splitlines()], printed.err

    return shown


@pytest.fixture
def refusal(shown):
    return lambda source, *flags: shown(source, *flags, status=2)[1]
