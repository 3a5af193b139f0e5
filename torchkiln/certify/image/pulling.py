"""Whether the layers that an image adds can be pulled and unpacked, by rootless engines too."""

from collections.abc import Iterator, Mapping, Sequence

from torchkiln.certify.faults import Fault
from torchkiln.certify.image.added_layers import Layer
from torchkiln.certify.waivers import check_of
from torchkiln.formats.results import Check, Waiver

PULL_CHECK = "layers-can-be-pulled"
_GB = 10**9
_LARGEST_LAYER = 10 * _GB  # GHCR's limit


def check_pulling(layers: Mapping[int, Layer], waivers: Sequence[Waiver]) -> Check:
    faults = [fault for number, layer in layers.items() for fault in _faults(number + 1, layer)]
    return check_of(PULL_CHECK, faults, waivers)


def _faults(number: int, layer: Layer) -> Iterator[Fault]:
    for owner, file in layer.high_owners.items():
        yield Fault(
            f"in layer {number}, {file} belongs to the id {owner}",
            file,
            str(owner),
            fix="Rootless engines map no id above 65535, and a later chown does not help. "
            "Unpack with `tar --no-same-owner`, or chown in the same step.",
        )
    for file in layer.devices:
        # Engines skip those under /dev, which they mount over.
        if not file.startswith("/dev/"):
            fix = "Rootless engines cannot make one. Remove it in the same step."
            yield Fault(f"in layer {number}, {file} is a device", file, fix=fix, is_warning=True)
    if layer.size > _LARGEST_LAYER:
        size, file = layer.largest
        yield Fault(
            f"layer {number} holds {layer.size / _GB:.1f} GB, of which {file} {size / _GB:.1f}",
            file,
            fix="Some registries take no layer above 10 GB once compressed. Split the step.",
            is_warning=True,
        )
