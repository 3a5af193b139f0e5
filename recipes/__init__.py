"""Training recipes. The same code certifies the image that it runs in, and trains users' models.

This module exports what is needed to write a recipe. Importing it does not import torch.
"""

from .errors import Failed, NotRun
from .suite.declaration import recipe
from .suite.tolerances import Tolerance
from .suite.trial import Trial

__all__ = ["Failed", "NotRun", "Tolerance", "Trial", "recipe"]
