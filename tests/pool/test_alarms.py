import queue
import threading
import time

from serrano_py.pool.alarms import Alarm
from tests.scenes import PATIENCE


class SlowToReturn(queue.SimpleQueue):
    """As if the thread that sets an alarm lost the GIL as soon as it had queued its call."""

    def put(self, call):
        super().put(call)
        time.sleep(0.02)


def test_an_alarm_that_is_due_before_set_returns_can_be_set_again():
    alarm = Alarm()
    alarm._calls = SlowToReturn()
    for _ in range(3):
        rung = threading.Event()
        assert alarm.set(0, rung.set) and rung.wait(PATIENCE)
