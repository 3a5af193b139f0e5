"""The sites that the launchers are tested at."""

import uuid

import pytest

from tests.recipes.conftest import reviews, tiny  # noqa: F401 (fixtures)
from tests.support.kubernetes import kubernetes_cluster
from tests.support.servers import eventually
from tests.support.shell_image import publish_shell_image
from tests.support.sites import DockerSite, LaunchSite
from tests.support.slurm import slurm_cluster


@pytest.fixture(scope="package")
def shell(docker, engine, registry, tmp_path_factory):
    tag, digest = publish_shell_image(docker, engine, registry, tmp_path_factory.mktemp("shell"))
    yield tag, digest
    docker("rmi", digest, check=False)


@pytest.fixture(scope="package")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def kubernetes(engine, tmp_path_factory):
    with kubernetes_cluster(tmp_path_factory.mktemp("kubernetes"), engine) as cluster:
        yield cluster


@pytest.fixture
def site(request, kiln, shell, docker, monkeypatch):
    """Every test ends by showing that its job left nothing behind."""
    on, name = request.param, f"test-{uuid.uuid4().hex[:8]}"
    cluster = DockerSite(docker, name) if on == "docker" else request.getfixturevalue(on)
    for variable, value in cluster.env.items():
        monkeypatch.setenv(variable, value)
    site = LaunchSite(on, cluster, kiln, shell[0], name)
    site.configure()
    yield site
    eventually(lambda: not cluster.leftovers(), "the job to be gone", seconds=120)
