import asyncio
import io
import re
import threading

import pytest

from serrano_py.delegates import Progress
from tests.scenes import CALLERS, FEEDS, Hold, call, model_doing, raising, wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


def percentages(file):
    return [int(number) for number in re.findall(r"(\d+)%", file.getvalue())]


@pytest.mark.parametrize("caller", CALLERS)
def test_a_terminal_sees_the_bar_grow(caller):
    screen = Terminal()
    model = model_doing(int, lambda: wait_until(lambda: 50 in percentages(screen)))
    call(caller, model, "run", FEEDS, delegate=Progress(file=screen, mininterval=0))
    seen = percentages(screen)
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 100)
    assert screen.getvalue().count("\n") == 1
    assert not any("tqdm" in type(thread).__module__ for thread in threading.enumerate())


def test_a_pipe_gets_one_plain_line(capsys):
    model_doing(int).run(FEEDS, delegate=Progress("two\nlines\x1b[2J"))
    out, err = capsys.readouterr()
    assert not out and err.startswith(r"two\nlines\x1b[2J: 100%|")
    assert err.endswith("\n") and err[:-1].isprintable()


async def test_concurrent_runs_share_a_bar_and_the_next_get_a_new_one():
    log, hold = io.StringIO(), Hold()
    model = model_doing(hold, delegate=Progress(file=log))
    for count in (7, 3):
        hold.released.clear()
        calls = asyncio.gather(*(model.run_async(FEEDS) for _ in range(count)))
        await asyncio.sleep(0)  # so that all have begun before any ends
        hold.released.set()
        await calls
    assert re.findall(r"100%.*, (\S+) runs\n", log.getvalue()) == ["7/7", "3/3"]


def test_runs_one_after_another_share_a_bar_if_their_number_is_known():
    log = io.StringIO()
    progress = Progress(runs=2, file=log)
    model_doing(int).run(FEEDS, delegate=progress)
    assert not log.getvalue()
    with pytest.raises(KeyError):
        model_doing(int, raising(KeyError())).run(FEEDS, delegate=progress)
    assert percentages(log) == [75] and log.getvalue().endswith("2/2 runs, 1 stopped\n")


def test_tqdms_own_options():
    screen, model = Terminal(), model_doing(int)
    model.run(FEEDS, delegate=Progress(file=screen, disable=True))
    assert not screen.getvalue()
    with pytest.raises(KeyError, match="colur"):
        model.run(FEEDS, delegate=Progress(file=screen, colur="red"))
