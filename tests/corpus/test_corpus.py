"""Files that an earlier release read must keep their fingerprints, or the runs made from them cannot resume.

`fingerprints.json` was written by the release that first read each file. Add to it, and never change an entry.
"""

import json
from pathlib import Path

import pytest

from ncf_jax.config.data import ReadConfig
from ncf_jax.readers.reading import read

FOLDER = Path(__file__).parent
CASES = json.loads((FOLDER / "fingerprints.json").read_text())


@pytest.mark.filterwarnings("ignore::ncf_jax.errors.NcfWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_file_is_read_as_it_was_released(name):
    data = read(FOLDER / "inputs" / name, ReadConfig(**CASES[name]["settings"]))
    assert data.fingerprint() == CASES[name]["fingerprint"]


EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize(("name", "expected"), EXPECTED.items(), ids=EXPECTED)
def test_a_hard_case_is_read_correctly_or_reported(command, name, expected):
    status, out, err = command("inspect", FOLDER / "cases" / name, "--json", *expected.get("flags", []))
    message = err.replace(name, "")
    if words := expected.get("error_mentions_one_of"):
        assert status == 2
        assert any(word in message for word in words)
    elif words := expected.get("warning_or_error_mentions_one_of"):
        assert status == 2 or message.count("warning:") - message.count("seems to have event types") == 1
        assert any(word in message for word in words)
    else:
        summary = json.loads(out)
        for key in expected.keys() - {"flags"}:
            assert (summary[key][:10] if "time" in key else summary[key]) == expected[key]
