"""Importing this makes the probe of the machine meet a driver that does not start."""

import sys

if sys.orig_argv[-1] == "recipes.machine":
    import torch

    def refuse():
        raise RuntimeError("Error 802: system not yet initialized\nA long trace")

    torch.cuda.init = refuse
