"""A variant from the text of its spec."""

from tests.support.workspace import Kiln
from torchkiln.spec.workspace import Workspace


def variant_of(folder, spec):
    Kiln(folder).spec(spec)
    return Workspace(folder).select("app")[0]
