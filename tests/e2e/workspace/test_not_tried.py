"""Image checks have no GPU. What they excuse for that reason, they name."""

import json

from tests.support.certifying import checks_of, only
from tests.support.packages import write_wheel

NEEDS_THE_DRIVER = "import ctypes; ctypes.CDLL('libcuda.so.1')"

# As the lazy imports of transformers and trl do.
HIDES_THE_CAUSE = """
try:
    import transformer_engine
except Exception as error:
    raise RuntimeError("Could not import module 'Trainer'.") from error
"""


def test_what_needs_a_driver_is_named_and_is_no_pass(kiln, own_name):
    folder = kiln.root / "images" / own_name
    tool = {"peft-1.data/scripts/adapt": "#!python\nimport peft"}
    wheels = [
        write_wheel(folder, "transformer-engine", "1", code=NEEDS_THE_DRIVER),
        write_wheel(folder, "peft", "1", code=HIDES_THE_CAUSE, files=tool),
    ]
    spec = {"base": "cpu", "imports": "peft", "steps": [{"pip": [each.name for each in wheels]}]}
    kiln.spec(json.dumps(spec), own_name)
    names = ["packages-import", "listed-modules-import", "commands-start", "libraries-train"]

    checks = checks_of(kiln("build", "test", "--json", *only(names)))

    said = "Not tried, for want of a GPU's driver: {}.".format
    assert [(checks[name]["status"], checks[name]["message"]) for name in names] == [
        ("passed", said("peft, transformer_engine")),
        ("not-run", said("peft")),
        ("passed", said("adapt")),
        ("not-run", said("peft")),
    ]
