"""`compile` with everything but Inductor, whose kernels are no operators and so have no twins."""

from unittest.mock import patch

import torch
from kiln_recipes import recipe
from kiln_recipes.builtin import compiler
from kiln_recipes.models import transformer


@recipe(gpus=1)
def compile_stand_in(trial):
    eager = torch._dynamo.lookup_backend("aot_eager")
    with (
        patch.object(torch._dynamo, "lookup_backend", return_value=eager),
        patch.object(transformer, "LARGE", transformer.SMALL),
    ):
        return compiler.compile(trial)
