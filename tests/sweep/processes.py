"""The command as a process of its own, for tests that stop or kill it."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

import psutil

ROOT = Path(__file__).parents[2]


class Command(subprocess.Popen):
    started: ClassVar[list["Command"]] = []

    def __init__(self, *arguments):
        self.mark = uuid.uuid4().hex
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TEST_MARK": self.mark}
        command = [sys.executable, "-m", "ssd_lightning", *map(str, arguments)]
        # A shell's background job, which may be running these tests, ignores SIGINT and passes that on.
        heed_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        super().__init__(command, env=environment, preexec_fn=heed_sigint, **output)
        self.started.append(self)

    @classmethod
    def kill_all(cls):
        """Kills whatever is left of the commands so far, as a test that fails would leave it."""
        while cls.started:
            command = cls.started.pop()
            command.kill()
            for process in command.descendants():
                with suppress(psutil.Error):
                    process.kill()
            command.wait()

    def descendants(self):
        """All that it started, even those that have lost their parent."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found


def wait_until(condition, seconds=120):
    """The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
