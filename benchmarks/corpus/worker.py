"""A process that runs ports, so that one which hangs or is killed costs only its own result."""

import multiprocessing
import traceback
import warnings

from ports import BROKEN, CRASHES, TIMES_OUT, Outcome


def _serve(connection):
    import jax
    from trial import attempt

    warnings.simplefilter("ignore")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    while True:
        port = connection.recv()
        try:
            outcome = attempt(port)
        except Exception as error:
            outcome = Outcome(BROKEN, type(error).__name__, traceback.format_exc())
        connection.send(outcome)


class Worker:
    # Compiled programs pile up, and a process may hold only so many memory maps.
    LIFETIME = 16

    def __init__(self):
        self._process = None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        self._served = 0
        theirs.close()

    def run(self, port, timeout):
        if self._process is None:
            self._start()
        try:
            self._connection.send(port)
            outcome = self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            self.stop()
            return Outcome(CRASHES, "the process died", f"Its exit code was {code}.")
        self._served += 1
        if outcome is None or self._served == self.LIFETIME:
            self.stop()
        return outcome or Outcome(TIMES_OUT)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
