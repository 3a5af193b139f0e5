"""What identifies an image in every engine and registry."""

from torchkiln.formats.image import ImageConfig


def test_the_content_id_ignores_what_an_engine_adds_and_nothing_else():
    runtime = {"Env": ["A=1"], "Cmd": ["sh"]}
    blob = {
        "os": "linux",
        "architecture": "amd64",
        "rootfs": {"diff_ids": ["a"]},
        "config": runtime,
    }
    inspected = {"Os": "linux", "Architecture": "amd64", "RootFS": {"Layers": ["a"]}}
    inspected["Config"] = runtime | {"Hostname": "x", "User": "", "Labels": None}
    same = ImageConfig.from_inspect(inspected).content_id
    assert ImageConfig.from_blob(blob).content_id == same
    for change in (
        {"architecture": "arm64"},
        {"rootfs": {"diff_ids": ["b"]}},
        {"config": {"Env": ["A=1"]}},
    ):
        assert ImageConfig.from_blob(blob | change).content_id != same
