"""Waivers and the speed gate: how a spec writes them, and what they decide."""

import random
from datetime import date

import pytest

from tests.support.results import results_on
from tests.support.workspace import Kiln
from torchkiln.certify.speed import Baseline, judge_speed, with_repeat
from torchkiln.certify.verdict import judge
from torchkiln.certify.waivers import apply_waivers, expiry
from torchkiln.errors import BadInput
from torchkiln.formats.results import Check, Floor, SpeedRules, Waiver
from torchkiln.spec.workspace import Workspace

LAST_DAY = date(2027, 3, 31)


def variant_of(folder, spec):
    Kiln(folder).spec(spec)
    return Workspace(folder).select("app")[0]


def timed(*samples, gpus=1, workload=1, **hardware):
    results = results_on(gpus=gpus)[1]
    check = Check(
        name="speed",
        status="passed",
        device="cuda" if gpus else "cpu",
        figures={"workload": workload, "tokens": sorted(samples)[len(samples) // 2]},
        series={"tokens": list(samples)},
    )
    machine = results.hardware.model_copy(update=hardware)
    return results.model_copy(update={"checks": [check], "hardware": machine})


@pytest.mark.parametrize(
    ("results", "tolerance", "status"),
    [
        (timed(100, 100, 100), None, "passed"),
        (timed(900, 900, 900), None, "passed"),
        (timed(20, 30, 96), None, "passed"),
        (timed(80, 80, 84), None, "failed"),
        (timed(80, 80, 84), 0.2, "passed"),
        (timed(12, 12, 13, driver="999"), None, "failed"),
        (timed(12, 12, 13, cpu="Another CPU"), None, "not-run"),
        (timed(12, 12, 13, gpus=2), None, "not-run"),
        (timed(12, 12, 13, nodes=2), None, "not-run"),
        (timed(12, 12, 13, workload=2), None, "not-run"),
    ],
)
def test_the_best_sample_is_compared_with_the_same_hardwares_median(results, tolerance, status):
    baseline = Baseline("last", timed(60, 100, 400))
    assert judge_speed(results, SpeedRules(tolerance=tolerance), baseline).status == status


def measured(draw, speed):
    """A run on some GPU of the model: 2% of jitter, a cool start, and bursts of other load."""
    speed *= draw.uniform(0.99, 1.01)
    samples = [speed * draw.gauss(1, 0.02) for _ in range(15)]
    samples[0] *= 1.08
    for disturbed in draw.sample(range(15), draw.randint(0, 3)):
        samples[disturbed] *= draw.uniform(0.5, 0.9)
    return timed(*samples)


def fails_three_times(draw, speed):
    baseline, results = Baseline("last", measured(draw, 100)), measured(draw, speed)
    verdicts = []
    for _ in range(3):
        verdicts.append(judge_speed(results, SpeedRules(), baseline).status)
        results = with_repeat(results, measured(draw, speed))
    return verdicts == ["failed"] * 3


@pytest.mark.parametrize(("speed", "least", "most"), [(100, 0, 0), (97, 0, 0), (90, 85, 100)])
def test_on_gpus_a_loss_of_a_tenth_fails_and_noise_does_not(speed, least, most):
    draw = random.Random(0)
    assert least <= sum(fails_three_times(draw, speed) for _ in range(100)) <= most


def test_a_cool_gpus_first_samples_hide_no_regression():
    slower = timed(100, 99, *[90] * 13)
    assert judge_speed(slower, SpeedRules(), Baseline("last", timed(100))).status == "failed"


def test_a_repeat_adds_its_samples():
    pooled = with_repeat(timed(10, 10, 10), timed(10, 99, 10))
    assert judge_speed(pooled, SpeedRules(), Baseline("last", timed(100))).status == "passed"


@pytest.mark.parametrize(
    ("floor", "status", "words"),
    [
        (Floor(figure="tokens", at_least=100), "passed", "floors met: 1"),
        (
            Floor(figure="speed.tokens", at_least=101),
            "failed",
            "100, below the spec's floor of 101",
        ),
        (Floor(figure="tokens", at_least=101, hardware="test gpu"), "failed", "below"),
        (Floor(figure="tokens", at_least=101, hardware="cpu"), "not-run", "no floor applies"),
        (Floor(figure="token", at_least=1), "failed", "no such metric (workload, tokens)"),
    ],
)
def test_floors(floor, status, words):
    check = judge_speed(timed(100), SpeedRules(floors=[floor]), None)
    assert check.status == status
    assert words in check.message


@pytest.mark.parametrize(
    ("name", "day", "status"),
    [
        ("no-secrets", LAST_DAY, "waived"),
        ("no-secrets", date(2027, 4, 1), "failed"),
        ("fsdp", LAST_DAY, "failed"),
    ],
)
def test_a_waiver_holds_to_its_last_day_and_for_no_recipe(name, day, status):
    waivers = [Waiver(check=name, reason="MPI needs the key.", until=LAST_DAY)]
    checks = [Check(name=each, status="failed") for each in (name, "compiler-works")]
    assert [check.status for check in apply_waivers(checks, waivers, day)] == [status, "failed"]
    assert (expiry(waivers, day) is None) == (day == LAST_DAY)


def test_results_that_call_a_required_recipe_waived_earn_nothing():
    assert judge(results_on(status="waived")).level is None


def test_a_child_and_a_variant_add_to_what_they_inherit(tmp_path):
    Kiln(tmp_path).spec(
        """
        base: cpu
        imports: numpy
        waivers: {check: no-secrets, reason: old, until: 2027-01-01}
        speed: {tolerance: 20%, floors: {causal-lm.tokens_per_s: "1,000"}}
        """,
        "top",
    )
    variant = variant_of(
        tmp_path,
        """
        parent: top
        imports: [torch.distributed]
        variants:
          default:
            waivers: [{check: no-secrets, reason: new, until: 2027-03-31}]
            speed: {floors: {figure: matmul_tflops, at_least: 6e2, hardware: H100}}
        """,
    )
    assert variant.imports == ["numpy", "torch.distributed"]
    assert variant.waivers == [Waiver(check="no-secrets", reason="new", until=LAST_DAY)]
    assert (variant.speed.tolerance, [f.at_least for f in variant.speed.floors]) == (
        0.2,
        [1000, 600],
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("waivers: {check: fsdp, reason: r, until: 2027-01-01}", "No recipe can be"),
        ("waivers: {check: no-secret, reason: r, until: 2027-01-01}", "Did you mean `no-secrets`"),
        ("waivers: {check: no-secrets, reason: r, until: soon}", "'soon' is not a date"),
        ("waivers: {check: no-secrets, until: 2027-01-01}", "`reason` is missing"),
        ("waivers: {check: no-secrets, reason: r}", "`until` is missing"),
        ("speed: {tolerance: 15}", "Write it as 15% or as 0.15"),
        ("speed: {floors: {tokens: fast}}", "'fast' is not a number"),
        ("imports: [flash-attn]", "'flash-attn' is not a module"),
    ],
)
def test_a_wrong_one_is_refused_with_its_line(tmp_path, line, words):
    with pytest.raises(BadInput) as refusal:
        variant_of(tmp_path, f"base: cpu\n{line}")
    assert str(refusal.value).startswith("images/app/image.yaml:2: ")
    assert words in str(refusal.value)
