"""Fixtures of the recipes, with nothing of torchkiln: the older torches run them without it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
OPINIONS = {"positive": ["great", "lovely", "fine"], "negative": ["awful", "dull", "weak"]}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(HERE) and "cli" in item.fixturenames:
            item.add_marker(pytest.mark.ranks)


class Cli:
    """Runs `recipes` as a user of a checkout does."""

    def __init__(self, folders):
        self.folders = folders

    def start(self, *arguments, env=None, python=(sys.executable,), module="recipes"):
        return subprocess.Popen(
            [*python, "-m", module, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=900)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def certify(self, *names, nonce="c0ffee", device=None, **options):
        """The finished process, with its `results`, and its `checks` by name."""
        out = self.folders.mktemp("results")
        only = [f"--only={name}" for name in names] + [f"--device={device}"] * bool(device)
        done = self("certify", "--out", out, "--nonce", nonce, *only, **options)
        assert (out / "recipes.json").exists(), done.stderr
        done.results = json.loads((out / "recipes.json").read_text())
        done.checks = {check["name"]: check for check in done.results["checks"]}
        return done

    def train_many(self, jobs, ranks=2, **options):
        """Runs each job's options in turn on one set of ranks, to start torch only once.

        Returns each job's exit status or error, for each rank.
        """
        plan = self.folders.mktemp("jobs") / "jobs.json"
        plan.write_text(json.dumps(jobs, default=str))
        env = {"KILN_RECIPES_PATH": HERE / "workspaces" / "training", "JOBS": plan}
        done = self("run", "jobs", "--ranks", ranks, env=env | options.pop("env", {}), **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(plan.with_name("outcomes.json").read_text())

    def metric(self, out, name="loss", kind="train"):
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        return [line[name] for line in lines if line["kind"] == kind]

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    def at_start_up(self, module):
        """Variables under which every interpreter begins by importing `module`."""
        folder = self.folders.mktemp("site")
        shutil.copy(module, folder / "sitecustomize.py")
        return {"PYTHONPATH": folder}


@pytest.fixture(scope="session")
def cli(tmp_path_factory):
    return Cli(tmp_path_factory)


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """Model-made reviews of varied length, sorted by their label."""
    path, draw = tmp_path_factory.mktemp("data") / "reviews.csv", random.Random(0)
    rows = [
        f"a {' '.join(draw.choices(words, k=draw.randint(1, 6)))} film,{label}\n"
        for label, words in OPINIONS.items()
        for _ in range(31)
    ]
    path.write_text("text,label\n" + "".join(rows))
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tokenizer for `reviews`, the configs of tiny models, and a chat template."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    folder = tmp_path_factory.mktemp("tiny")
    special = {f"{kind}_token": f"[{kind}]" for kind in ("pad", "unk", "cls", "eos", "mask")}
    words = [*special.values(), "a", "film", *OPINIONS["positive"], *OPINIONS["negative"]]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[unk]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[eos]", 3), ("[cls]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    size = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"intermediate_size": 64, "max_position_embeddings": 16}
    size |= {"bos_token_id": 3, "eos_token_id": 3}
    files = {
        "tokenizer_config": special | {"tokenizer_class": "PreTrainedTokenizerFast"},
        "llama": size | {"model_type": "llama", "tie_word_embeddings": True},
        "gemma2": size
        | {"model_type": "gemma2", "final_logit_softcapping": 0.5}
        | {"num_key_value_heads": 2, "head_dim": 16},
        "mixtral": size
        | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4},
        "mamba": size | {"model_type": "mamba", "state_size": 4},
        "gpt2": size | {"model_type": "gpt2"},
        "bert": size
        | {"model_type": "bert", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat.jinja").write_text(
        "{% for m in messages %}{{ '[cls]' if m.role == 'user' else '[mask]' }} {{ m.content }} "
        "[eos] {% endfor %}{% if add_generation_prompt %}[mask] {% endif %}"
    )
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Model-made conversations in the words of `tiny`."""
    path, draw = tmp_path_factory.mktemp("data") / "chats.jsonl", random.Random(0)
    with path.open("w") as file:
        for asked, answered in [OPINIONS.values()] * 12:
            texts = [draw.choices(words, k=draw.randint(1, 3)) for words in (asked, answered)]
            turns = zip(("user", "assistant"), map(" ".join, texts), strict=True)
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path


@pytest.fixture
def command(capsys):
    """Runs `recipes` in this process, which has torch already. Returns the status and all said."""
    from recipes.cli.main import main

    def run(*arguments):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            status = main(list(map(str, arguments)))
        finally:
            signal.signal(signal.SIGTERM, handler)
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def cache():
    """Keeps the environments that slow tests make, from one run to the next."""
    folder = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "torchkiln-tests")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def _no_gpu():
    """These tests are about the CPU path, also on a machine that has GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
