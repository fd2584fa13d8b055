import gc
import logging
import os
import signal
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime
os.environ["MPLBACKEND"] = "agg"  # so that no plot opens a window

import pytest
from hypothesis import HealthCheck, settings

import serrano_py as sr
from tests.compiler import verifier

# A shell's background job ignores Ctrl-C, and so would the scripts that the tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded, and with no deadline: the first example of a test may have kernels to compile.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or every full collection would go through all the tests and all that they import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def kernels_are_cached_for_this_session_only(tmp_path_factory, request):
    """Its workers and the scripts that it starts share a folder, and the user's is left alone."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SERRANO_CACHE_DIR", str(shared / "kernels"))
        yield


@pytest.fixture(autouse=True, scope="session")
def every_plan_is_verified():
    with pytest.MonkeyPatch.context() as monkeypatch:
        verifier.install(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def every_kernel_links(caplog):
    """A kernel that cannot be linked falls back to NumPy, which gives the right result."""
    yield
    logged = [each for each in caplog.get_records("call") if each.name == "serrano_py"]
    assert not [each.getMessage() for each in logged if each.levelno >= logging.WARNING]


@pytest.fixture
def open_folder():
    """A folder that anyone may enter, which pytest's own are not."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.fixture
def one_worker():
    scheduler = sr.Scheduler(workers=1)
    yield scheduler
    scheduler.close(cancel=True)


@pytest.fixture
def three_workers():
    scheduler = sr.Scheduler(workers=3)
    yield scheduler
    scheduler.close(cancel=True)
