"""Runs that must give the same losses: one repeated from its record, and one compiled."""

import json

import pytest


def test_a_run_that_was_extended_and_changed_is_repeated_as_it_happened(
    cli, command, tiny, reviews, tmp_path
):
    """The model has dropout, so even the number of ranks shows in the losses."""
    run, again, tokens = tmp_path / "run", tmp_path / "again", tmp_path / "tokens"
    model = ["--model", tiny / "gpt2.json"]
    assert command("prepare", *model, "--data", reviews, "--out", tokens)[0] == 0
    words = ["train", *model, "--device=cpu", "--out", run, "--report-to=none"]
    cli(*words, "--data", reviews, "--steps=3", "--learning-rate=1e-2")
    # The same data, by its checksum.
    second = cli(*words, "--data", tokens, "--steps=6", "--learning-rate=3e-2", "--ranks=2")
    assert "resuming after step 3 of 6" in second.stderr

    repeated = cli("train", "--from-record", run, "--out", again)

    assert repeated.returncode == 0, repeated.stderr
    for name in ("loss", "learning_rate"):
        assert cli.metric(again, name) == cli.metric(run, name)
    starts = json.loads((again / "run.json").read_text())["starts"]
    assert [(one["steps_done"], one["config"]["ranks"]) for one in starts] == [(0, 1), (3, 2)]


@pytest.mark.full
def test_a_compiled_run_matches_an_eager_one_and_needs_a_compiler(cli, tiny, reviews, tmp_path):
    words = ["train", "--model", tiny / "llama.json", "--data", reviews, "--device=cpu"]
    words += ["--strategy=fsdp", "--steps=3", "--learning-rate=1e-2"]
    cache = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}

    broken = cli(*words, "--compile", "--out", tmp_path / "on", env=cache | {"CXX": "absent"})
    compiled = cli(*words, "--compile", "--out", tmp_path / "on", env=cache)
    cli(*words, "--out", tmp_path / "off")

    assert "Leave --compile out" in broken.stderr
    assert compiled.returncode == 0, compiled.stderr
    assert cli.metric(tmp_path / "on") == pytest.approx(cli.metric(tmp_path / "off"), rel=1e-4)
