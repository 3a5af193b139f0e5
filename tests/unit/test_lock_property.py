"""Generated steps, parents and overrides give a lock that meets its spec, or a refusal.

The judge here knows the index's content, and nothing of torchkiln's own check.
"""

import itertools
import json
import random

import pytest
from packaging.requirements import Requirement

from tests.support.packages import sha256
from torchkiln.errors import BadInput
from torchkiln.formats.inventory import Distribution
from torchkiln.formats.lock import packages_after

NAMES, VERSIONS = ["aa", "bb", "cc", "dd", "ee"], ["1", "2", "3"]
BASE = {"ee": Distribution(version="2")}


def requirement(chance, names, bare):
    bound = f"{chance.choice(['==', '>=', '<=', '!='])}{chance.choice(VERSIONS)}"
    return chance.choice(names) + ("" if chance.random() < bare else bound)


def generate_index(chance, index, private):
    """The requirements of each release. `cc` is private, and has a public namesake."""
    needs, ours = {}, set()
    for (position, name), version in itertools.product(enumerate(NAMES), VERSIONS):
        below = chance.sample(
            NAMES[position + 1 :], min(len(NAMES) - position - 1, chance.randint(0, 2))
        )
        needs[name, version] = [requirement(chance, [each], 0.4) for each in below]
        if (name, version) == ("ee", "2"):
            needs[name, version] = []
        wheel = (private if name == "cc" else index).wheel(name, version, needs[name, version])
        ours.add(sha256(wheel))
    index.wheel("cc", "2", code="STRANGER = 1"), index.wheel("cc", "9")
    return needs, ours


def generate_step(chance):
    names = chance.sample(NAMES, chance.randint(1, 2))
    return {
        "pip": [requirement(chance, [name], 0.4) for name in names],
        "overrides": [requirement(chance, NAMES, 0.5)] if chance.random() < 0.4 else [],
    }


def holds(text, versions):
    need = Requirement(text)
    return need.name in versions and versions[need.name] in need.specifier


def faults(steps, states, needs):
    """`states` has the versions after each step."""
    for number, (step, state) in enumerate(zip(steps, states, strict=True)):
        before = states[number - 1] if number else {"ee": "2"}
        said = [Requirement(text) for text in (*step["pip"], *step["overrides"])]
        for position, earlier in enumerate(steps[: number + 1]):
            for text in earlier["pip"]:
                pin = Requirement(text)
                has_held = all(holds(text, each) for each in states[position:number])
                lines = map(Requirement, step["overrides"]) if position == number else said
                moves = any(
                    line.name == pin.name
                    and line.specifier
                    and before.get(pin.name, "0") not in line.specifier
                    if position < number
                    else line.name == pin.name
                    and (line.specifier & pin.specifier).is_unsatisfiable()
                    for line in lines
                )
                if has_held and not holds(text, state) and not moves:
                    yield f"step {number} breaks {text} of step {position}"
        forced = {
            Requirement(text).name for each in steps[: number + 1] for text in each["overrides"]
        }
        for name, version in state.items():
            for text in needs[name, version]:
                if not holds(text, state) and Requirement(text).name not in forced:
                    yield f"step {number} leaves {name} {version} without {text}"


def has_solution(step, needs):
    for choice in itertools.product(VERSIONS, repeat=len(NAMES)):
        state, pending = dict(zip(NAMES, choice, strict=True)), list(step["pip"])
        for text in pending:
            pending += needs[Requirement(text).name, state[Requirement(text).name]]
        if all(holds(text, state) for text in pending):
            return True
    return False


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 200))]
)
def test_a_lock_meets_its_spec_or_is_refused(lock, index, other, seed):
    chance = random.Random(seed)
    needs, ours = generate_index(chance, index, other)
    steps = [generate_step(chance) for _ in range(chance.randint(2, 4))]
    steps[0]["indexes"] = other.url
    texts, split = list(map(json.dumps, steps)), chance.randint(0, len(steps) - 1)

    try:
        sections = lock(texts[split:], parent_steps=texts[:split], installed=BASE)
    except BadInput as refusal:
        message = str(refusal)
    else:
        states = [packages_after({"ee": "2"}, sections[: n + 1]) for n in range(len(steps))]
        assert not list(faults(steps, states, needs))
        assert {each.origin.sha256 for section in sections for each in section.added} <= ours
        return
    assert "`overrides: [" in message or "No release of" in message, message
    assert "may come only from" not in message, message
    if (
        message.startswith(f"images/{'top' if split else 'app'}/image.yaml:4:")
        and not steps[0]["overrides"]
    ):
        assert not has_solution(steps[0], needs), message
