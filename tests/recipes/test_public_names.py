"""What users' recipes, scripts and run folders rely on. The lists are the last release's."""

import ast
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import recipes
from tests.recipes.test_export import TEMPLATE, qwen3_5
from tests.recipes.test_fine_tuning_jobs import weights_in
from tests.support.released import FIRST_RELEASE, LAST_RELEASE, check_out

ROOT = Path(__file__).parents[2]

# By module: each name, and after a dot each method or property, that those recipes use.
NAMES = {
    "": """recipe NotRun Failed Tolerance
        Trial.sized Trial.record Trial.record_series Trial.require Trial.within""",
    ".models.base": "IGNORED Workload Score.loss Model.blocks",
    ".models.bert": "BASE SMALL TOPICS",
    ".models.deferred": "DeferredWeights.of",
    ".models.huggingface": "HuggingFace",
    ".models.isolation": "isolate_examples",
    ".models.lora": "Lora",
    ".models.output_layer": "OutputLayer.score RecordedCall find_output_layer",
    ".models.stand_in": "stand_in_for",
    ".models.transformer": """WORDS Language.batch Transformer.flops_per_token
        SMALL LARGE.width LARGE.layers LARGE.length LARGE.rows_per_rank""",
    ".models.wide": "Wide.batch SMALL LARGE.hidden",
    ".network": "rdma_ports",
    ".ranks.renamed": "all_gather reduce_scatter",
    ".ranks.world": """World.rank World.size World.nodes World.on_gpu World.device_name World.alone
        World.sum World.gather World.barrier World.synchronize""",
    ".suite.conversations": "LEARNING_RATE LENGTH llama one_at_a_time packed",
    ".suite.fabric": """read rejection Transport.fabrics Transport.networks Transport.channels
        Transport.direct_channels Transport.nvlink""",
    ".suite.measure": "MIB curve_error peak_memory reset_peak_memory seconds_per_call tensor_error",
    ".suite.operators": "Operators.names Operators.product_types",
    ".suite.oracle": "check_against_float64",
    ".suite.parity": """STEPS check_learning check_parity check_replicas compare reference train
        trainer_for Run.losses Run.seconds_per_step""",
    ".suite.peaks": "share_of_peak",
    ".suite.tolerances": """CONVOLUTION OPERATION OVERLAP.limit PROGRESS.limit RESUMED TRAINING
        TENSOR_CORE_SPEED_UP.limit WHOLE_TENSORS.limit""",
    ".training.checkpoint": "save load",
    ".training.optimization": "Optimization",
    ".training.precision": """PRECISIONS allow_tf32 fastest_mixed
        Precision.dtype Precision.skip_reason Precision.forward""",
    ".training.strategies.expert": "SpreadExperts",
    ".training.strategies.sharded": "fsdp2_skip_reason replicas",
    ".training.trainer": "Trainer.step",
}
# The leading parameters, in order. Callers pass them by position or by keyword.
PARAMETERS = {
    ":recipe": "ranks gpus capability libraries seconds nodes one_node",
    ":Tolerance": "limit reason",
    ":Trial": "world folder fabric figures series",
    ":Trial.sized": "self cpu gpu",
    ":Trial.record": "self name value",
    ":Trial.record_series": "self name values",
    ":Trial.require": "self holds otherwise",
    ":Trial.within": "self what error tolerance advice",
    ".models.transformer:Language": """vocabulary width layers heads length rows_per_rank
        learning_rate experts dropout""",
    ".suite.measure:seconds_per_call": "world work calls",
    ".suite.oracle:check_against_float64": "trial what operation reference inputs tolerance advice",
    ".suite.parity:check_learning": "trial trainer workload answers most_steps",
    ".suite.parity:check_parity": """trial workload strategy parameter_shards optimizer_shards
        divided slack""",
    ".suite.parity:compare": "trial run expected precision label",
    ".suite.parity:train": "trainer workload ranks steps",
    ".suite.parity:trainer_for": "workload world strategy precision accumulation",
}
FLAGS = {
    "list": "json",
    "run": "device ranks fabric",
    "certify": "out only device nonce fabric",
    "doctor": "explain json seconds",
    "train": """out from-record task model revision from-scratch tokenizer data eval-data
        text-column label-column encoding sequence-length batch-size accumulation epochs steps
        learning-rate schedule warmup weight-decay clip seed device ranks strategy precision
        activation-checkpointing whole-logits eval-every checkpoint-every profile config documents
        quotes plain-labels chat-template packing lora-rank lora-alpha lora-dropout lora-targets
        lora-export decay-norms balancing-loss compile export-dtype report-to dry-run gpu-memory""",
    "prepare": """out config model revision tokenizer chat-template data task sequence-length
        packing text-column label-column encoding documents quotes plain-labels processes part""",
    "library": "",
}
RECIPES = """amp apex attention-cudnn attention-efficient attention-flash attention-math bert bf16
    causal-lm checkpoint compile cudnn data-loading data-parallel ddp deepspeed1 deepspeed2
    deepspeed3 determinism expert-parallel fairscale fp16 fp8 fsdp fsdp-tensor-parallel fsdp1 fsdp2
    host-transfer hybrid matmul nccl paged-cache peer-transfer pipeline-parallel sparsity speed
    streams tensor-parallel tf32 transport zero chunked-loss lora sft"""


def lookup(module, name):
    return attrgetter(name)(importlib.import_module(f"recipes{module}"))


@pytest.mark.parametrize("module", NAMES)
def test_names_exist(module):
    for name in NAMES[module].split():
        lookup(module, name)


@pytest.mark.parametrize("location", PARAMETERS)
def test_parameters_keep_their_names_and_order(location):
    expected = PARAMETERS[location].split()

    actual = list(inspect.signature(lookup(*location.split(":"))).parameters)

    assert actual[: len(expected)] == expected


def test_a_trial_and_a_trainer_work_as_recipes_use_them(tmp_path):
    world = lookup(".ranks.world", "World")(torch.device("cpu"))
    workload = replace(lookup(".models.transformer", "SMALL"), width=32, layers=1)
    trial = recipes.Trial(world, tmp_path)
    trainer = lookup(".suite.parity", "trainer_for")(workload, world)

    step = trainer.step(workload.batch(0, 1))
    trial.record_series("First step", [step.loss, step.gradient_norm, step.seconds])
    with pytest.raises(recipes.Failed, match=r"sum is off by 2, and 1 is allowed\. Fix it\."):
        trial.within("sum", 2.0, recipes.Tolerance(1, "a reason"), "Fix it.")

    assert (trial.figures, list(trial.series)) == ({"sum_error": 2.0}, ["first_step"])
    assert trainer.model.blocks()[0].attention.query.in_features == 32
    assert (trainer.precision.name, trainer.precision.skip_reason(world.device)) == ("fp32", None)
    assert trainer.strategy.adamw_options()["lr"] == workload.learning_rate
    assert {"module", "optimizer", "scaler"} <= set(vars(trainer.strategy))


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(cli, command):
    shown = cli(command, "--help")

    assert shown.returncode == 0, shown.stderr
    offered = re.findall(r"^  --([a-z-]+)", shown.stdout, re.MULTILINE)
    assert set(FLAGS[command].split()) <= set(offered)


def test_recipes_keep_their_names(cli):
    listed = json.loads(cli("list", "--json").stdout)

    assert set(RECIPES.split()) <= {recipe["name"] for recipe in listed}


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    """People have copied the release's built-in recipes, and started runs with its trainer."""
    return check_out(LAST_RELEASE, tmp_path_factory.mktemp("release")).folder / "recipes"


def test_copied_recipes_import_and_their_calls_fit(pinned):
    """This covers the GPU recipes too, which cannot run here."""
    checked = set()
    for path in sorted((pinned / "builtin").glob("[!_]*.py")):
        tree = ast.parse(path.read_text())
        scope = {"__name__": __name__, "__package__": "recipes.builtin"}
        # Also the imports that are inside functions.
        imports = [one for one in ast.walk(tree) if isinstance(one, ast.ImportFrom) and one.level]
        exec(compile(ast.Module(imports, []), path, "exec"), scope)
        imported = set(scope)
        for node in ast.walk(tree):
            used = node.func if isinstance(node, ast.Call) else node
            if not isinstance(used, ast.Name | ast.Attribute):
                continue
            first, _, attributes = ast.unparse(used).partition(".")
            if first not in imported or not re.fullmatch(r"[\w.]*", attributes):
                continue
            target = attrgetter(attributes)(scope[first]) if attributes else scope[first]
            if isinstance(node, ast.Call) and inspect.isfunction(target):
                signature = inspect.signature(target)
                starred = any(isinstance(argument, ast.Starred) for argument in node.args)
                bind = signature.bind_partial if starred else signature.bind
                bind(*node.args, **{keyword.arg: keyword for keyword in node.keywords})
                checked.add(ast.unparse(used))

    assert {"check_parity", "fabric.rejection", "checkpoints.save"} <= checked


def run_package(package, *arguments):
    return subprocess.run(
        [sys.executable, "-m", package.name, *map(str, arguments)],
        cwd=package.parent,
        env=os.environ | {"PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.mark.full
def test_copied_recipes_pass_on_todays_package(pinned, tmp_path):
    package = shutil.copytree(ROOT / "recipes", tmp_path / "kiln_recipes")
    shutil.rmtree(package / "builtin")
    shutil.copytree(pinned / "builtin", package / "builtin")

    done = run_package(package, "certify", "--out", tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads((tmp_path / "recipes.json").read_text())["checks"]
    passed = {check["name"] for check in checks if check["status"] == "passed"}
    assert {"amp", "bert", "checkpoint", "expert-parallel", "fsdp", "nccl", "speed"} <= passed


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "task"), [("gpt2", "causal-lm"), ("bert", "masked-lm"), ("bert", "classification")]
)
def test_a_run_of_the_first_release_resumes_and_repeats_to_the_same_losses(
    cli, tmp_path_factory, tiny, reviews, tmp_path, model, task
):
    """Its data is what today's runs read differently: Markdown, end tokens, a label of -1."""
    package = check_out(FIRST_RELEASE, tmp_path_factory.mktemp("release")).folder / "recipes"
    texts = [line.split(",")[0] for line in reviews.read_text().splitlines()[1:]]
    data = tmp_path / ("data.csv" if task == "classification" else "data.md")
    rows = (
        f"{text} [eos]" + f",{n % 3 - 1}" * (data.suffix == ".csv") for n, text in enumerate(texts)
    )
    data.write_text("text,label\n" + "\n".join(rows))
    old, kept, remade = (tmp_path / name for name in ("old", "kept", "remade"))
    command = ["train", "--model", tiny / f"{model}.json", "--data", data, "--device=cpu"]
    command += ["--strategy=fsdp", "--steps=6", "--checkpoint-every=3", "--learning-rate=3e-3"]
    first = run_package(package, *command, "--task", task, "--out", old)
    assert first.returncode == 0, first.stderr
    for copy in (kept, remade):
        shutil.rmtree(shutil.copytree(old, copy) / "checkpoints" / "step-000000006")
    shutil.rmtree(remade / ".tokens")
    tokenised = (kept / ".tokens/train/tokens").stat().st_mtime_ns

    for copy in (kept, remade):
        second = cli(*command, "--task", task, "--out", copy)

        assert "resuming after step 3 of 6" in second.stderr
        assert cli.metric(copy) == cli.metric(old)
    assert (kept / ".tokens/train/tokens").stat().st_mtime_ns == tokenised
    # That release let this rewrite the record, though it trains nothing.
    run_package(package, *command, "--task", task, "--out", old, "--learning-rate=1")
    again = cli("train", "--from-record", old, "--out", tmp_path / "again")
    assert again.returncode == 0, again.stderr
    assert cli.metric(tmp_path / "again") == cli.metric(old)


@pytest.mark.full
def test_prepared_data_and_a_run_of_the_last_release_go_on_to_the_same_losses(
    cli, pinned, tiny, chats, tmp_path
):
    prepared, old, resumed, again = (tmp_path / n for n in ("prepared", "old", "resumed", "again"))
    model = ["--model", tiny / "llama.json", "--task=sft", "--chat-template", tiny / "chat.jinja"]
    done = run_package(pinned, "prepare", *model, "--data", chats, "--out", prepared)
    assert done.returncode == 0, done.stderr
    command = ["train", *model, "--data", prepared, "--device=cpu", "--batch-size=2"]
    command += ["--steps=6", "--checkpoint-every=3", "--learning-rate=3e-3"]
    done = run_package(pinned, *command, "--out", old)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(shutil.copytree(old, resumed) / "checkpoints" / "step-000000006")

    done = cli(*command, "--out", resumed)
    assert "resuming after step 3 of 6" in done.stderr
    assert cli.metric(resumed) == cli.metric(old)

    done = cli("train", "--from-record", old, "--out", again)
    assert done.returncode == 0, done.stderr
    assert cli.metric(again) == cli.metric(old)


def misread_by_the_last_release(folder, kind):
    """Data that it accepted, and that today's runs read in another way or refuse."""
    folder.mkdir()
    if kind == "text":
        (folder / "train.txt").write_text("a great film\n\na dull film\n" * 20)
        (folder / "test.txt").write_text("a weak film\nfine\n" * 20)
        (folder / "more.txt.zip").write_text("skipped")
        return ["--task=causal-lm"]
    if kind == "table":
        rows = ['1,"  a great film",x', '2,"a film,NA', "3,dull,x", '4,weak",NA', "Id,Text,Label"]
        (folder / "a.csv").write_text("\n".join(["id,text,label", *rows * 5]))
        return ["--task=classification"]
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    turns = [{"role": "user", "content": "a film"}, {"role": "assistant", "content": "dull"}]
    chats = [[turns[0], turns[1] | {"weight": 0}, *turns], [turns[0], call]] * 6
    rows = (json.dumps({"messages": chat, "system": "great"}) for chat in chats)
    (folder / "a.jsonl").write_text("\n".join(rows))
    return ["--task=sft"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["text", "table", "chats"])
def test_a_run_of_the_last_release_keeps_its_reading_of_files(cli, pinned, tiny, tmp_path, kind):
    data, old, resumed, again, prepared = (tmp_path / name for name in "abcde")
    options = [*misread_by_the_last_release(data, kind), "--data", data]
    options += ["--model", tiny / ("bert.json" if kind == "table" else "llama.json")]
    options += ["--chat-template", tiny / "chat.jinja"] if kind == "chats" else []
    command = ["train", *options, "--device=cpu", "--batch-size=2", "--steps=6"]
    command += ["--checkpoint-every=3", "--learning-rate=3e-3"]
    for arguments in ([*command, "--out", old], ["prepare", *options, "--out", prepared]):
        done = run_package(pinned, *arguments)
        assert done.returncode == 0, done.stderr
    shutil.rmtree(shutil.copytree(old, resumed) / "checkpoints" / "step-000000006")
    shutil.rmtree(resumed / ".tokens")
    tokens = (prepared / "shards/000000/tokens").read_bytes()

    assert "resuming after step 3 of 6" in cli(*command, "--out", resumed).stderr
    assert cli("train", "--from-record", old, "--out", again).returncode == 0
    assert cli("prepare", *options, "--out", prepared).returncode == 0

    assert cli.metric(resumed) == cli.metric(again) == cli.metric(old)
    assert (prepared / "shards/000000/tokens").read_bytes() == tokens


@pytest.mark.full
def test_runs_of_the_last_release_keep_the_defaults_that_they_began_with(
    cli, pinned, tiny, chats, tmp_path
):
    """A new run would spare the norms, balance the experts, train tokens and keep vision."""
    (tmp_path / "new.jinja").write_text(TEMPLATE)
    qwen3_5().save_pretrained(tmp_path / "qwen")
    typo = ["--lora-rank=2", "--lora-targets", "q_proj", "vproj"]
    for name, options in {
        "experts": ["--model", tiny / "mixtral.json", "--weight-decay=1", "--strategy=fsdp"],
        "lora": ["--model", tmp_path / "qwen", "--tokenizer", tiny, *typo],
    }.items():
        old, resumed = tmp_path / f"{name}-old", tmp_path / f"{name}-resumed"
        command = ["train", *options, "--task=sft", "--chat-template", tmp_path / "new.jinja"]
        command += ["--data", chats, "--device=cpu", "--steps=6", "--checkpoint-every=3"]
        command += ["--learning-rate=1e-2", "--report-to=none"]
        done = run_package(pinned, *command, "--out", old)
        assert done.returncode == 0, done.stderr
        shutil.rmtree(shutil.copytree(old, resumed) / "checkpoints" / "step-000000006")

        done = cli(*command, "--out", resumed)

        assert done.returncode == 0, done.stderr
        assert "resuming after step 3 of 6" in done.stderr
        assert cli.metric(resumed) == cli.metric(old)
        torch.testing.assert_close(weights_in(resumed), weights_in(old), atol=0, rtol=0)
