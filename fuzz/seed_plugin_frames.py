"""Writes the body of each recorded plugin frame into the corpus directory given."""

import json
import sys
from pathlib import Path

recorded = json.loads((Path(__file__).parent / "../libs/wire/tests/plugin-vectors.json").read_text())
for number, vector in enumerate(recorded["vectors"]):
    Path(sys.argv[1], f"recorded-{number}").write_bytes(bytes.fromhex(vector["hex"])[4:])
