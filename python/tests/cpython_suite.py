"""Runs CPython's own multiprocessing tests on our classes.

python cpython_suite.py START_METHOD [unittest's options and test names]
"""

import importlib
import multiprocessing
import sys
import unittest
from pathlib import Path

import tensorlend.torch.multiprocessing as mp

OURS = ["Event", "JoinableQueue", "Pipe", "Pool", "Process", "Queue", "SimpleQueue"]
CASES = [
    "TestCloseFds",
    "TestIgnoreEINTR",
    "TestInitializers",
    "TestSimpleQueue",
    "TestStdinBadfiledescriptor",
    "TestTimeouts",
    "TestWait",
    "WithProcessesTestConnection",
    "WithProcessesTestEvent",
    "WithProcessesTestPicklingConnections",
    "WithProcessesTestPoll",
    "WithProcessesTestPollEintr",
    "WithProcessesTestPool",
    "WithProcessesTestPoolWorkerErrors",
    "WithProcessesTestPoolWorkerLifetime",
    "WithProcessesTestProcess",
    "WithProcessesTestQueue",
    "WithProcessesTestSubclassingProcess",
]
# These must fail. docs/reference/multiprocessing.md lists the differences.
DELIBERATE = [
    # An item that cannot be pickled raises in `put`.
    "test_queue_feeder_donot_stop_onexc",
    # `empty` goes on working after `close`.
    "test_closed_queue_empty_exceptions",
]


def install():
    """Put our classes in the standard module, and CPython's test cases in this one."""
    for name in OURS:
        setattr(multiprocessing, name, getattr(mp, name))
    suite = importlib.import_module("test._test_multiprocessing")
    suite.PRELOAD[:] = [__name__]
    suite.install_tests_in_module_dict(globals(), multiprocessing.get_start_method())
    assert all(getattr(suite.ProcessesMixin, name) is getattr(mp, name) for name in OURS[:-1])
    for name in DELIBERATE:
        if hasattr(suite._TestQueue, name):
            unittest.expectedFailure(getattr(suite._TestQueue, name))


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    # The cases get a module that a fork server can import by name.
    module = importlib.import_module(Path(__file__).stem)
    unittest.main(module, CASES, [sys.argv[0], *sys.argv[2:]])
elif __name__ != "__mp_main__":
    install()
