"""pip still works in an image whose steps have moved what its constraint file pins."""

import json

from tests.support.packages import write_wheel

FILE = "/etc/pip/constraint.txt"
PINS = """
# Ours.
mpmath==1.3.0
networkx==3.6.1
filelock>=3
filelock==1; python_version < "3"
fsspec<2027
pip==26.3.1
setuptools==84.2.1
"""


def test_a_later_pip_install_neither_fails_nor_moves_a_package_back(kiln, engine, run_in, own_name):
    folder = kiln.root / "images" / own_name
    moved = [write_wheel(folder, name, "9000") for name in ("networkx", "filelock", "fsspec")]
    later = write_wheel(folder, "later", "1", ["networkx>=9000", "fsspec"])
    kiln.write(f"images/{own_name}/pins", PINS)
    steps = [
        {"copy": {"from": "pins", "to": FILE, "mode": "644"}},
        {"copy": {"from": later.name, "to": "/opt/"}},
        {"run": f"printf '[install]\\nconstraint = {FILE}' > /etc/pip.conf"},
        {"pip": [wheel.name for wheel in moved]},
        {"uninstall": "setuptools"},
    ]
    kiln.spec(json.dumps({"base": "cpu", "steps": steps}), own_name)
    kiln("build")

    image = f"torchkiln/{own_name}:default"
    assert run_in(image, "cat", FILE).splitlines() == [
        *("# Ours.", "mpmath==1.3.0", "networkx==9000", "filelock>=3"),
        *('filelock==1; python_version < "3"', "fsspec==9000", "pip==26.3.1"),
    ]
    installed = run_in(image, "pip", "install", "--no-index", f"/opt/{later.name}")
    assert "Successfully installed later-1\n" in installed

    # The layer that installs is followed by those of `uninstall` and of the recipes.
    installing = engine.config(image).layers[-3]
    kiln("build", "--force")
    assert engine.config(image).layers[-3] == installing
