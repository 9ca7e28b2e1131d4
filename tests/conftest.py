import pytest
from hypothesis import HealthCheck, settings

import hf_tinygpt
from hf_tinygpt import cli
from support import SHARED, prose

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--everything", action="store_true", help="also run the tests that need a network")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--everything"):
        for item in items:
            if item.get_closest_marker("network"):
                item.add_marker(pytest.mark.skip(reason="needs the Hub or a package index: pass --everything"))


@pytest.fixture(scope="session")
def corpora():
    if not (SHARED / "corpora").is_dir():
        pytest.skip("needs the corpora in ../shared")
    return SHARED / "corpora"


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_bytes(prose(60_000).encode())
    return path


@pytest.fixture(scope="session")
def trained(book, tmp_path_factory):
    """A real run with a window of 32 tokens. Tests must leave it as it is."""
    return hf_tinygpt.train(book, out=tmp_path_factory.mktemp("trained"), steps=120, context=32, device="cpu")


@pytest.fixture
def tinygpt(capsys):
    """Runs the command in this process, and returns its exit code, standard output and standard error."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main([str(word) for word in words])
        return stopped.value.code, *capsys.readouterr()

    return run
