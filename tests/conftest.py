import pytest

from tests.support import checkpoints, servers


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory):
    """Keeps the tests' builds out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITREE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return checkpoints.write_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def repository(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    built = servers.logitree("build", llama, "--out", folder)
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="session")
def server(repository):
    with servers.embedded("--model-repository", repository) as running:
        yield running


@pytest.fixture(scope="session")
def triton(repository):
    with servers.triton(repository) as running:
        yield running


@pytest.fixture(
    scope="session", params=["server", pytest.param("triton", marks=pytest.mark.triton)]
)
def host(request):
    """Each host in turn, with the same repository."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def gateway(triton):
    with servers.embedded("--upstream", triton.grpc, verb="gateway") as running:
        yield running


@pytest.fixture(
    scope="session", params=["server", pytest.param("gateway", marks=pytest.mark.triton)]
)
def front(request):
    """Each server of the JSON routes in turn."""
    return request.getfixturevalue(request.param)
