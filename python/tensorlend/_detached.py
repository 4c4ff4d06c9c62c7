"""The background process of `serve(detach=True)`. Its standard input is a connection's end."""

import contextlib
import os
import pickle
import signal
import sys

from . import _native
from ._errors import Error
from ._serving import start


def _start() -> _native.Serving:
    with _native.open_connection(0) as caller:
        request = caller.recv()
        sources = (caller.recv() for _ in request.get("places", ()))
        try:
            serving = start(request, sources, is_dedicated=True)
        except Exception as error:
            caller.send(pickle.dumps(error))
            raise
        # This fails if the caller has died meanwhile, so no server is left that nobody was told of.
        caller.send(None)
        return serving


def main() -> None:
    # Any thread may get a signal, and only the wake-up descriptor then wakes this one.
    signals, wake_up = os.pipe()
    os.set_blocking(wake_up, False)
    signal.set_wakeup_fd(wake_up)
    signal.signal(signal.SIGHUP, lambda *_: None)
    for ending in signal.SIGINT, signal.SIGTERM:
        signal.signal(ending, lambda *_: sys.exit())
    # The thread that started this process may have had signals blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.closing(_start()) as serving:
        while True:
            if signal.SIGHUP in os.read(signals, 256):
                # `tensorlend ps` shows the reason for a failure.
                with contextlib.suppress(Error):
                    serving.reload()


if __name__ == "__main__":
    main()
