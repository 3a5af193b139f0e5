"""Writes objects as YAML in which every text stays text for kubectl."""

import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

# kubectl reads `no` and `on` as booleans, and `0o7` and `1E3` as numbers.
_PLAIN = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)(?:--|/)?[a-z][\w./:@=-]*", re.I)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = None if _PLAIN.fullmatch(text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def as_yaml(objects: Iterable[Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.sort_base_mapping_type_on_output = _Representer, False  # type: ignore[assignment]
    yaml.explicit_start, yaml.default_flow_style, yaml.width = True, False, 1 << 20
    yaml.dump_all(objects, text)
    return text.getvalue()
