import pytest

import serrano_py as sr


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
