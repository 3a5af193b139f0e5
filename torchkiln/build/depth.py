"""Tells before a build whether the image would have more layers than Docker allows."""

from torchkiln.build.plan import Plan
from torchkiln.errors import BadInput
from torchkiln.formats.image import ImageConfig
from torchkiln.lock.layers import MAX_LAYERS


def require_room(plan: Plan, base: ImageConfig) -> int:
    """Return how many more layers it could have."""
    ours = 1 + bool(plan.variant.inherited("workdir"))  # the recipes, and WORKDIR
    total = len(base.layers) + len(plan.layers) + ours
    if total > MAX_LAYERS:
        raise BadInput(
            f"{plan.variant} would have {total} layers, {len(base.layers)} of them its base's. "
            f"Docker allows {MAX_LAYERS}.",
            "Join neighbouring `run`, `apt` or `pip` steps, or copy folders in place of files.",
            where=plan.layers[-1].where if plan.layers else plan.variant.base_where,
        )
    return MAX_LAYERS - total
