"""Checking scripts in a child process, so that a crash or a hang is one more result."""

import multiprocessing
import os
import signal
from contextlib import redirect_stdout

from tools.fuzz.compare import check
from tools.fuzz.generate import generate
from tools.fuzz.seeds import Outcome, outcome_of

_SCRIPTS_PER_CHILD = 1000


def _outcome(job):
    def check_job():
        script = generate(job) if isinstance(job, int) else job
        with redirect_stdout(None):  # what `Print` writes
            return check(script.function(), script.settings)

    return outcome_of(check_job)


def _serve(connection, parents_end):
    parents_end.close()
    while True:
        try:
            connection.send(_outcome(connection.recv()))
        except (EOFError, BrokenPipeError):
            return


class Isolated:
    """Call it with a seed or a script."""

    def __init__(self, timeout):
        self.timeout, self.child, self.served = timeout, None, 0

    def __call__(self, job):
        if self.child is None:
            context = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
            self.connection, theirs = context.Pipe()
            self.child, self.served = context.Process(target=_serve, args=(theirs, self.connection), daemon=True), 0
            self.child.start()
            theirs.close()
        try:
            self.connection.send(job)
            if not self.connection.poll(self.timeout):
                self.close()
                return Outcome("hang", f"no result in {self.timeout} s")
            outcome = self.connection.recv()
        except (EOFError, OSError):
            self.child.join()
            code = self.close()
            return Outcome("crash", signal.Signals(-code).name if code < 0 else f"exit code {code}")
        self.served += 1
        if outcome.kind or self.served == _SCRIPTS_PER_CHILD:  # a fault may have damaged the child's memory
            self.close()
        return outcome

    def close(self):
        """End the child, and return its exit code."""
        child, self.child = self.child, None
        if child is None:
            return None
        child.kill()
        child.join()
        self.connection.close()
        return child.exitcode
