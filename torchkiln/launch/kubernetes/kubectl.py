"""Talks to a cluster through kubectl, which knows every way of logging in to one."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass

from torchkiln.errors import Failed, Unavailable, tail
from torchkiln.launch.kubernetes.manifests import Object

_RESPONSE_SECONDS = 60
_REFUSED = re.compile(
    r"Error from server \((BadRequest|Forbidden|Invalid|NotFound|AlreadyExists)\)|"
    r"is invalid|denied the request"
)


@dataclass(frozen=True)
class Kubectl:
    context: str | None = None
    namespace: str | None = None

    @property
    def command(self) -> list[str]:
        choices = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{flag}={value}" for flag, value in choices.items() if value)]

    def create(self, resource: Object) -> Object:
        text = self("create", "--output=json", "--filename=-", stdin=json.dumps(resource))
        return dict(json.loads(text))

    def get(self, kinds: str, selector: str) -> list[Object]:
        return list(json.loads(self("get", kinds, selector, "--output=json"))["items"])

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        """Its standard output alone, since warnings go to the other."""
        if not shutil.which("kubectl"):
            fix = "Install it. `launch --dry-run` prints the manifests without it."
            raise Unavailable("`kubectl` is not installed.", fix)
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                input=stdin,
                capture_output=True,
                errors="replace",
                timeout=_RESPONSE_SECONDS,
                process_group=0,  # out of the reach of Ctrl-C, which is ours to handle
            )
        except subprocess.TimeoutExpired:
            raise _unreachable(f"kubectl was silent for {_RESPONSE_SECONDS} s.") from None
        if done.returncode and _REFUSED.search(done.stderr):
            fix = "Check the settings under `kubernetes`, and your rights in the namespace."
            raise Failed("Kubernetes refused the job.", fix, detail=tail(done.stderr, 8))
        if done.returncode:
            raise _unreachable(tail(done.stderr, 2))
        return done.stdout


def _unreachable(detail: str) -> Unavailable:
    fix = "See what `kubectl cluster-info` says, and check KUBECONFIG and kubernetes.context."
    return Unavailable("No Kubernetes cluster responds.", fix, detail=detail)
