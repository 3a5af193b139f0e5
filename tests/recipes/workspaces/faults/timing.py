"""The speed recipe with a slow optimizer, and on the path that it takes with several GPUs."""

import time
from unittest.mock import patch

import torch
from kiln_recipes import recipe
from kiln_recipes.builtin import speed


@recipe()
def speed_with_a_delay(trial):
    step = torch.optim.AdamW.step

    def delayed(*arguments, **options):
        time.sleep(0.1)
        return step(*arguments, **options)

    with patch.object(torch.optim.AdamW, "step", delayed):
        return speed.speed(trial)


@recipe()
def speed_on_every_rank(trial):
    with patch.object(speed, "MAX_CALLS", 1):
        return speed._measure(trial, trial.world)
