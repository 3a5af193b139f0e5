"""What a secret looks like. No finding repeats the secret, since findings are published."""

import re
from collections.abc import Iterator, Mapping

# Each begins with fixed text, which is what makes searching gigabytes quick.
_TOKENS = {
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{30,}",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36,}",
    "a GitHub personal token": rb"github_pat_\w{50,}",
    "a GitLab token": rb"glpat-[\w-]{20,}",
    "an AWS access key": rb"A[KS]IA[A-Z0-9]{16}\b",
    "a Google API key": rb"AIza[\w-]{35}(?![\w-])",
    "an NVIDIA API key": rb"nvapi-[\w-]{40,}",
    "a PyPI token": rb"pypi-AgE[\w-]{50,}",
    "a Slack token": rb"xox[abprs]-\d+-[\w-]{20,}",
    "a model provider's API key": rb"sk-(?:proj|ant|svcacct)-[\w-]{40,}",
    "a Weights & Biases key": rb"wandb_v1_\w{40,}",
}
_TOKEN_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _TOKENS.items()}
_PRIVATE_KEY = re.compile(
    rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]|[\w-]++: [^\r\n\\]{0,80}+){1,40}+[A-Za-z0-9+/]{40}"
    rb"(?![A-Za-z0-9+/]{0,40}\.\.)"  # a manual shortens its example with dots
)
_LOGINS = {
    "an address with a password": r"://[^\s/:@]{1,100}:([^\s/@]{4,200})@",
    "an address with a token": r"https?://([\w-]{20,200})@",
    "an Authorization header": r"(?i)authorization: *(?:bearer|basic|token) +([^\s\"']{8,})",
    "a password in a command": r"\bcurl\b[^\n|;&]{0,500}? (?:-u|--user) [^\s:]+:([^\s\"']{4,})",
}
_SECRET_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:token|secret|passw(?:or)?d|pat|auth(?:token)?|credentials?"
    r"|(?:api|access|secret|private|license|wandb|ngc)[_-]?key)$"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})["']?[ \t]*[=:][ \t]*["']?([^\s"',;]+)""")
_NETRC = re.compile(r"(?m)(?:^|\s)password\s+(\S+)")
_PLACEHOLDER = re.compile(
    r"(?i)^(?:[$<{%(\[*]|pass(?:word)?$)|\$[{(]|\{\{|example|xxxx|your[_ -]|change.?me|placeholder"
)
_SHORTEST = 8

_VENDORS = re.compile(
    r".*-packages/|.*/node_modules/|/usr/(?:local/)?(?:lib|include)|/usr/share/|/var/lib/"
)
_TEST_DATA = re.compile(r"(?i)[/_.-](?:test|example|sample|fixture|mock|demo|docs?/)")
_SETTINGS = re.compile(
    r"(?i)(?:/\.[^/]+|/(?:credentials|config|environment|stored_tokens|[\w.-]*rc)"
    r"|\.(?:env|conf|cfg|ini|toml|ya?ml|json|properties|list|sources|sh|txt))$"
)


def is_specific(value: str) -> bool:
    """Whether this text is too unusual to occur by chance."""
    return len(value) >= 16 or (len(value) >= _SHORTEST and bool(re.search(r"\d\D|\D\d", value)))


def in_variable(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Each secret's kind, and the secret."""
    yield from _tokens(value.encode(errors="replace"))
    yield from _logins(value)
    is_plain = len(value) < _SHORTEST or value.startswith(("/", "~", "http")) or value.isdigit()
    if _SECRET_NAME.search(name) and not (is_plain or _PLACEHOLDER.search(value)):
        yield "what its name says is a secret", value


def in_instruction(text: str) -> Iterator[tuple[str, str]]:
    yield from _tokens(text.encode(errors="replace"))
    yield from _logins(text)
    for name, value in _ASSIGNMENT.findall(text):
        yield from ((f"a secret in {name}", secret) for _, secret in in_variable(name, value))


def in_file(path: str, content: bytes, known: Mapping[str, bytes]) -> Iterator[str]:
    """The kinds of secret. `known` has those whose values we know, by a name for each."""
    yield from (name for name, value in known.items() if value in content)
    is_vendors = _VENDORS.match(path)
    if b"\0" in content[:1024] or (is_vendors and _TEST_DATA.search(path)):
        return
    yield from (kind for kind, _ in _tokens(content))
    if is_vendors or len(content) > 1 << 18:
        return
    text, file_name = content.decode(errors="replace"), path.rpartition("/")[2].removesuffix(".txt")
    pairs = [(file_name, text.strip())] if len(text.split()) == 1 else []
    if _SETTINGS.search(path):
        text = re.sub(r"(?m)^[ \t]*[#;].*", "", text)
        yield from (kind for kind, _ in _logins(text))
        pairs += _ASSIGNMENT.findall(text)
        pairs += [("password", each) for each in _NETRC.findall(text) if "netrc" in path]
    for name, value in pairs:
        # A tokenizer's settings have an "unk_token". A real token is not a word.
        if _SECRET_NAME.search(name) and re.search(r"\d", value) and _is_varied(value):
            yield from (f"a secret in {name}" for _ in in_variable(name, value))


def _tokens(content: bytes) -> Iterator[tuple[str, str]]:
    for kind, pattern in _TOKEN_PATTERNS.items():
        for found in pattern.finditer(content):
            token, before = found[0].decode(), content[max(0, found.start() - 1) : found.start()]
            stands_alone = not (before.isalnum() or before in (b"+", b"_"))  # not inside base64
            if stands_alone and _is_varied(token) and not _PLACEHOLDER.search(token):
                yield kind, token
    if found_key := _PRIVATE_KEY.search(content):
        yield "a private key", found_key[0][-40:].decode()


def _logins(text: str) -> Iterator[tuple[str, str]]:
    for kind, pattern in _LOGINS.items():
        yield from ((kind, s) for s in re.findall(pattern, text) if not _PLACEHOLDER.search(s))


def _is_varied(value: str) -> bool:
    return len(set(value)) >= min(10, len(value) // 2 + 2)
