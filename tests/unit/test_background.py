"""Work beside a test: it is awaited or interrupted, and `speed` is never measured under it."""

import threading

import pytest

from tests.unit.test_given_gpus import IMAGE, Driverless
from torchkiln import interruption
from torchkiln.certify.recipe_suite import RecipeSuite
from torchkiln.errors import Failed
from torchkiln.formats.results import Check
from torchkiln.jobs import Background
from torchkiln.launch.job import Job


def test_an_error_interrupts_the_work():
    cleaned = threading.Event()

    def work():
        try:
            interruption.pending().wait(600)
            interruption.check()
        except KeyboardInterrupt:
            cleaned.set()
            raise

    def fail():
        with Background(work) as background:
            background.start()
            raise Failed("A check failed.")

    with pytest.raises(Failed):
        fail()

    assert cleaned.is_set()


class Watching(Driverless):
    """Notes what each job leaves out or names, and whether the other work ran beside it."""

    chooses_user = False

    def __init__(self, load, *checks):
        super().__init__(*checks)
        self.load, self.jobs = load, []

    def run(self, job, **options):
        named = [word for word in job.command if word.startswith("--only")]
        self.jobs.append((job.env.get("KILN_RECIPES_ALREADY_RUN"), named, self.load.is_running))
        if named:
            self.results.checks[:] = [Check(name="speed", status="passed")]
        return super().run(job)


class EndsWhenAwaited(Background):
    def __init__(self):
        self.awaited = threading.Event()
        super().__init__(self.awaited.wait)

    def wait(self):
        self.awaited.set()
        super().wait()


@pytest.mark.parametrize(
    ("is_started", "status", "jobs"),
    [
        (False, "passed", [(None, [], False)]),
        (True, "passed", [("speed", [], True), (None, ["--only=speed"], False)]),
        (True, "failed", [("speed", [], True)]),
    ],
)
def test_speed_waits_for_the_other_work(tmp_path, is_started, status, jobs):
    with EndsWhenAwaited() as load:
        if is_started:
            load.start()
        launcher = Watching(load, Check(name="ddp", status=status))
        suite = RecipeSuite("nlp", launcher, Job(IMAGE, ["recipes", "certify"], 60), tmp_path)
        run = suite.run([], upload=load)

    assert launcher.jobs == jobs
    assert [check.name for check in run.checks].count("speed") == len(jobs) - 1
    assert not run.partial
