"""Habits for the proxy, each as a hosted registry's source or manual describes it."""

import json
import uuid
from urllib.parse import parse_qs, urlsplit

_LIMIT = b'{"errors": [{"message": "You have reached your pull rate limit."}]}'


class Tokens:
    """Bearer logins whose tokens have scopes."""

    def __init__(self):
        self.granted = {}

    def __call__(self, request):
        url = urlsplit(request.path)
        if url.path == "/token":
            scopes = [each.split(":")[1:] for each in parse_qs(url.query).get("scope", [])]
            rights = {(name, each) for name, actions in scopes for each in actions.split(",")}
            self.granted[token := uuid.uuid4().hex] = self.grant(rights)
            return 200, {}, json.dumps({"token": token}).encode()
        name = "/".join(url.path.split("/")[2:4])
        actions = ["pull"] if request.command in ("GET", "HEAD") else ["pull", "push"]
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if all((name, each) in self.granted.get(token, ()) for each in actions):
            return None
        return 401, {"WWW-Authenticate": self.challenge(request, name, actions)}, b""

    def grant(self, rights):
        return rights

    def challenge(self, request, name, actions):
        realm = f"http://{request.headers['Host']}/token"
        return f'Bearer realm="{realm}",scope="repository:{name}:{",".join(actions)}"'


class QuayLogins(Tokens):
    """Asking for the right to push makes a repository. Until then nobody may read it."""

    def __init__(self):
        super().__init__()
        self.made = set()

    def grant(self, rights):
        self.made |= {name for name, action in rights if action == "push"}
        return {(name, action) for name, action in rights if name in self.made}


class HarborLogins(Tokens):
    """Any request that has a token and is refused gets a Basic challenge."""

    def challenge(self, request, name, actions):
        if request.headers["Authorization"]:
            return 'Basic realm="harbor"'
        return super().challenge(request, name, actions)


class QuayTagCache:
    """Each page of tags is kept by its address, and no write clears it."""

    def __init__(self):
        self.pages = {}

    def __call__(self, request):
        if "/tags/list" not in request.path:
            return None
        if request.path not in self.pages:
            self.pages[request.path] = request.forward()
        return self.pages[request.path]


class DockerHubPulls:
    """A manifest's GET is a pull, and its HEAD is not."""

    def __init__(self, limit=1000):
        self.limit, self.pulled = limit, []

    def __call__(self, request):
        if request.command != "GET" or "/manifests/" not in request.path:
            return None
        if len(self.pulled) >= self.limit:
            return 429, {"Retry-After": "0"}, _LIMIT
        if (answer := request.forward())[0] == 200:
            self.pulled.append(request.path.rpartition("/")[2])
        return answer
