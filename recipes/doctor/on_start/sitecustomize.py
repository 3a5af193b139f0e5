"""With this folder as PYTHONPATH, any Python describes itself instead of running its program."""

import json
import os
import sys
from pathlib import Path

if __name__ == "sitecustomize":
    packages = [found.stem for folder in sys.path for found in Path(folder).glob("*.*-info")]
    print("\n" + json.dumps({"executable": sys.executable, "packages": packages}), flush=True)
    os._exit(0)
