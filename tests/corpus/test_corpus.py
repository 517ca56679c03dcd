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
