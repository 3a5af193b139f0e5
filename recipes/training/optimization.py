"""How gradients become updates. The optimizer is AdamW."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Each maps the fraction of the run that is done to a multiplier for the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1.0 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Optimization:
    learning_rate: float
    weight_decay: float = 0.01
    clip: float = 1.0
    """The largest gradient norm. 0 switches clipping off."""
    accumulation: int = 1
    schedule: str = "constant"
    warmup: int = 0
    steps: int = 1
    decay_norms: bool = True
    """Whether weight decay applies to norms and biases too."""

    def rate_at(self, steps_done: int) -> float:
        if steps_done < self.warmup:
            return self.learning_rate * (steps_done + 1) / self.warmup
        done = (steps_done - self.warmup) / max(1, self.steps - self.warmup)
        return self.learning_rate * SCHEDULES[self.schedule](min(1.0, done))
