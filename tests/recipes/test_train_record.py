"""A run that was changed midway is repeated as it happened; prepared data; trackers; compiling."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient

from recipes.cli.train.metrics import Metrics
from recipes.errors import BadInput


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


def report(out, tracker, steps_done):
    with ThreadPoolExecutor(1) as pool:  # A run opens it in another thread, too.
        options = {"learning_rate": 0.1}
        opened = pool.submit(Metrics, out, steps_done, 2, False, [tracker], options).result()
    with opened as metrics:
        metrics.write("train", steps_done + 1, loss=1 / (steps_done + 1))


def test_mlflow_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    for steps_done in range(2):
        report(tmp_path, "mlflow", steps_done)

    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("torchkiln").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert [(one.step, one.value) for one in history] == [(1, 1), (2, 0.5)]
    assert (run.data.params, run.info.status) == ({"learning_rate": "0.1"}, "FINISHED")
    assert not (tmp_path / "tensorboard").exists()


def test_wandb_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    for steps_done in range(2):
        report(tmp_path, "wandb", steps_done)

    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / '.wandb-id').read_text()}.wandb"}
    assert any(b"train/loss" in file.read_bytes() for file in files)


def test_a_tracker_that_cannot_start_stops_the_run_and_one_that_fails_later_does_not(
    tmp_path, monkeypatch, capsys
):
    with Metrics(tmp_path, 0, 2, False, ["tensorboard"]) as metrics:
        metrics.logs["tensorboard"] = lambda *_: 1 / 0
        metrics.write("train", 1, loss=1.0)
        metrics.write("train", 2, loss=1.0)

    assert capsys.readouterr().err.count("tensorboard gets no more metrics") == 1
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(BadInput, match="cannot report to mlflow"):
        report(tmp_path, "mlflow", 0)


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
