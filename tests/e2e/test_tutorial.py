"""The tutorial's commands, as they are printed."""

import os
import re
import subprocess

import pytest

from tests.support.keys import signing_programs
from tests.support.models import CHAT_MODEL, download
from tests.support.workspace import PROGRAMS, REPOSITORY

pytestmark = pytest.mark.full


def test_it_goes_from_init_to_a_model_that_answers(kiln, tmp_path):
    blocks = re.findall(
        r"```sh\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL
    )
    # A container here may not reach the hub, so it is lent the host's copy of the model.
    download(CHAT_MODEL, tmp_path)
    lend = f"echo 'docker: {{env: {{HF_HUB_OFFLINE: 1, HF_HUB_CACHE: /hub}}, mounts: [\"{tmp_path}:/hub\"]}}' >> torchkiln.yaml\n"
    path = f"{PROGRAMS}:{os.environ['PATH']}:{signing_programs()}"

    done = subprocess.run(
        ["bash", "-e", "-c", "".join([blocks[0], lend, *blocks[1:]])],
        cwd=kiln.root,
        env=os.environ | kiln.env | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=1400,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == "On odd Tuesdays."
