"""The images that a user's Dockerfile starts from."""

import pytest

from torchkiln.build.from_lines import from_images, with_images


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_from_lines_are_read_as_docker_reads_them(ending):
    dockerfile = """
        ARG TAG="24.02"
        ARG BASE=ngc/torch:${TAG}-py3
        from $BASE as Builder
        RUN python3 <<E
        from os import path
        E
        FROM --platform=$BUILDPLATFORM tools:1
        FROM builder AS again
        FROM scratch
        FROM ${UNSET}
        FROM ${OTHER:-debian:12}
    """.replace("\n", ending)

    assert from_images(dockerfile, {}) == ["ngc/torch:24.02-py3", "debian:12"]
    assert from_images(dockerfile, {"TAG": "25.06"})[0] == "ngc/torch:25.06-py3"
    pinned = with_images(dockerfile, {}, {"ngc/torch:24.02-py3": "x@y"})
    assert pinned == dockerfile.replace("from $BASE", "from x@y")
