"""Parallel work, and what an interruption does to it."""

import threading
from contextlib import suppress

import pytest

from torchkiln import processes
from torchkiln.jobs import in_parallel, map_in_parallel


def test_an_item_waits_for_those_that_it_comes_after_although_a_job_is_free():
    events, free_one_ended = [], threading.Event()

    def work(item):
        events.append(f"{item} starts")
        if item == "parent":
            assert free_one_ended.wait(60)
        events.append(f"{item} ends")
        if item == "free":
            free_one_ended.set()

    in_parallel(["parent", "child", "free"], work, 2, lambda item: ["parent"] * (item == "child"))
    assert events.index("free ends") < events.index("parent ends") < events.index("child starts")


def test_as_many_run_at_once_as_there_are_jobs_and_no_more():
    two, three, met = threading.Barrier(2, timeout=60), threading.Barrier(3, timeout=0.5), []

    def work(item):
        with suppress(threading.BrokenBarrierError):
            three.wait()
            met.append(item)
        two.wait()

    in_parallel("abcdef", work, 2, lambda item: ())
    assert met == []


def test_results_keep_their_order():
    last_began = threading.Event()

    def upper(item):
        if item == "e":
            last_began.set()
        assert item != "a" or last_began.wait(60)
        return item.upper()

    assert map_in_parallel(upper, list("abcde"), 3) == list("ABCDE")


def test_an_error_in_one_job_ends_the_programs_of_the_others_and_lets_them_clean_up():
    started, cleaned = threading.Event(), []

    def sleep(index):
        try:
            command = ["sh", "-c", "echo; exec sleep 600"]
            processes.run(command, seconds=600, on_line=lambda line: started.set())
        except KeyboardInterrupt:
            cleaned.append(index)
            raise

    def work(item):
        if item == "sleeps":
            map_in_parallel(sleep, [0, 1], 2)  # jobs have jobs of their own, such as downloads
        elif started.wait(60):
            raise LookupError(item)

    with pytest.raises(LookupError):
        in_parallel(["sleeps", "fails"], work, 2, lambda item: ())
    assert cleaned


@pytest.mark.parametrize("jobs", ["0", "many", "1.5", "²"])
def test_jobs_must_be_a_number(kiln, jobs):
    kiln.spec("base: cpu")
    assert f"--jobs cannot be {jobs!r}" in kiln("render", f"--jobs={jobs}", status=2).err
