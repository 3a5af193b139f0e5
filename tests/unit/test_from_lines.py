"""The images that a user's Dockerfile starts from."""

import pytest

from torchkiln.build.from_lines import FromLines


def read(text, **arguments):
    return FromLines.read(text, arguments, "linux/arm64", "linux/amd64")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_from_lines_are_read_as_docker_reads_them(ending):
    dockerfile = """
        ARG TAG="24.02"
        ARG BASE=ngc/torch:${TAG}-py3
        from $BASE as Builder
        RUN python3 <<E
from os import path
FROM here
E
        FROM --platform=$BUILDPLATFORM tools:1
        FROM builder AS again
        FROM scratch
        FROM ${UNSET}
        FROM ${OTHER:-debian:12}
    """.replace("\n", ending)

    assert read(dockerfile).images == ["ngc/torch:24.02-py3", "debian:12"]
    assert read(dockerfile, TAG="25.06").images[0] == "ngc/torch:25.06-py3"
    pinned = read(dockerfile).with_images({"ngc/torch:24.02-py3": "x@y", "tools:1": "other"})
    assert pinned == dockerfile.replace("from $BASE", "from x@y")


@pytest.mark.parametrize(
    ("dockerfile", "start"),
    [
        ("FROM a AS one\nFROM b", "b"),
        ("FROM a AS One\nFROM b AS two\nFROM ONE AS three\nFROM three", "a"),
        ("FROM later\nFROM a AS later\nFROM b AS b", "b"),
        ("FROM a AS one\nFROM scratch\nCOPY --from=one / /", "scratch"),
        ("FROM a AS on-amd64\nFROM b AS on-arm64\nFROM on-$TARGETARCH", "b"),
        ("ARG TARGETARCH\nFROM a:${TARGETARCH}-$BUILDARCH", "a:arm64-amd64"),
        ("FROM --platform=linux/amd64 a", "a"),
        ("FROM \\\n  # why\n\n  --platform=$TARGETPLATFORM \\ \n a:\\\n1 \\\n AS one", "a:1"),
        ("# syntax=x\n# escape=`\nFROM `\n a\nRUN dir c:\\\nFROM b", "b"),
        ("FROM a\n# a comment \\\nFROM b", "b"),
        ("FROM a\nRUN python3 -c 'x = 1; \\\nfrom os'", "a"),
        ("FROM a\nCOPY <<-'A' <<\"B\" /\n\tFROM x\n\tA\nFROM y\nB\n", "a"),
        ("FROM a\nRUN cat << END > f\nFROM x\nEND", "a"),
        ("FROM a\nRUN echo 'a <<B' $((1<<4)) $(( 1 << 4 )) <<<text\nFROM b", "b"),
        ('FROM "a:1"', "a:1"),
        ("ARG A=a B='1' C=\"x y\"\nFROM $A:$B", "a:1"),
        ("ARG A=a\nFROM x\nARG A=b\nFROM $A", "a"),
        ("ARG REGISTRY\nFROM ${REGISTRY}a", "a"),
        ("ARG R=r\nARG S=\nFROM ${R:+$R/}${S:+no}${S-no}${T-a}:${S:-${U:-1}}", "r/a:1"),
        ("ARG V=12.8.1\nFROM a:${V%.*}-${V%%.*}-${V#*.}-${V##*.}", "a:12.8-12-8.1-1"),
        ("ARG V=12.8.1\nFROM a:${V//./}-${V/./_}", "a:1281-12_8.1"),
        ("ARG GIVEN=default\nFROM $GIVEN", "given"),
        ("ARG GIVEN\nFROM ${GIVEN:?missing}", "given"),
        ("FROM ${GIVEN:-undeclared}", "undeclared"),
        ("FROM", ""),
    ],
)
def test_the_image_that_the_last_stage_starts_from(dockerfile, start):
    assert read(dockerfile, GIVEN="given").built_stage(None).image == start


def test_a_target_is_followed_to_its_image():
    lines = read("FROM a AS base\nFROM base AS Train\nFROM b")
    assert lines.built_stage("train").image == "a"
    assert lines.built_stage("absent") is None
    assert read("# no stage").built_stage(None) is None


def test_only_an_image_for_the_target_is_pinned_and_lines_keep_their_numbers():
    lines = read("FROM --platform=linux/amd64 a\nFROM --platform=linux/arm64/v8 \\\n a AS b\nRUN x")
    expected = "FROM --platform=linux/amd64 a\nFROM --platform=linux/arm64/v8 a@1 AS b\n\nRUN x"
    assert lines.with_images({"a": "a@1"}) == expected
