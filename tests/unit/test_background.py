"""Work beside a test can be interrupted, and no speed that is judged is measured under it."""

import threading

import pytest

from tests.unit.test_given_gpus import IMAGE, Driverless
from torchkiln import interruption
from torchkiln.certify.recipe_suite import RecipeSuite
from torchkiln.formats.results import Check, Floor, SpecFacts, SpeedRules
from torchkiln.jobs import Background
from torchkiln.launch.job import Job

SPEED, REST, WAIT = (None, ["--only=speed"]), ("speed", []), "wait"


def test_stopping_interrupts_the_work_and_lets_it_clean_up():
    cleaned, background = threading.Event(), Background()

    def work():
        try:
            interruption.pending().wait(600)
            interruption.check()
        except KeyboardInterrupt:
            cleaned.set()
            raise

    background.start(work)
    background.stop()

    assert cleaned.is_set()


class Watching(Driverless):
    """Notes what each job leaves out and what it names. `speed` ends with the given check."""

    chooses_user = False

    def __init__(self, speed):
        super().__init__()
        self.speed, self.others, self.events = speed, list(self.results.checks), []

    def run(self, job, **options):
        named = [word for word in job.command if word.startswith("--only")]
        self.events.append((job.env.get("KILN_RECIPES_ALREADY_RUN"), named))
        self.results.checks[:] = [self.speed] if named else self.others
        return super().run(job)

    def suite(self, logs, floors=()):
        spec = SpecFacts(base="", certify="cpu", speed=SpeedRules(floors=floors))
        job, wait = Job(IMAGE, ["recipes", "certify"], 60), lambda: self.events.append(WAIT)
        return RecipeSuite("nlp", self, job, logs, spec, wait_until_idle=wait)


@pytest.mark.parametrize("status", ["passed", "failed"])
def test_speed_runs_once_and_first_and_its_verdict_counts(tmp_path, status):
    suite = (launcher := Watching(Check(name="speed", status=status))).suite(tmp_path)

    run = suite.run([], speed=suite.run_speed())

    assert launcher.events == [WAIT, SPEED, REST]
    assert [check.status for check in run.checks if check.name == "speed"] == [status]
    assert not run.partial


def test_a_whole_suite_waits_for_another_images_upload(tmp_path):
    (launcher := Watching(None)).suite(tmp_path).run([])

    assert launcher.events == [WAIT, (None, [])]


def test_a_missed_floor_is_measured_again_only_on_an_idle_machine(tmp_path):
    launcher = Watching(Check(name="speed", status="passed", device="cpu"))
    suite = launcher.suite(tmp_path, [Floor(figure="train_tokens_per_s", at_least=1)])

    suite.run([], speed=suite.run_speed())

    assert launcher.events[:5] == [WAIT, SPEED, REST, WAIT, SPEED]
