"""Hosts for the tests: network namespaces on one bridge, inside a user namespace of their own."""

import contextlib
import ctypes
import datetime
import os
import tempfile
from pathlib import Path

import torch.distributed as dist

import needs
from support import TIMEOUT, child, run, run_in_child

NEW_USER, NEW_NETWORK = 0x1000_0000, 0x4000_0000


def unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "cannot make a namespace")


def ip(*commands):
    # An ordinary user's PATH may lack the folder that has `ip`.
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    run("ip", "-batch", "-", input="\n".join(commands), env=os.environ | {"PATH": path})


def link_bytes():
    """What this host's link has received and sent. Traffic inside the host does not cross it."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    (counters,) = (line.partition(":")[2].split() for line in lines if "uplink:" in line)
    return int(counters[0]), int(counters[8])


def run_on_hosts(hosts, function, *args, exitcodes=None):
    """Call `function` on every rank of a gloo job. `hosts` has a list of ranks for each host."""
    needs.require("namespaces", "ip")
    with tempfile.TemporaryDirectory() as folder:

        def be_rank(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "uplink"
            size, timeout = sum(map(len, hosts)), datetime.timedelta(seconds=TIMEOUT)
            dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
            function(rank, *args)

        def be_host(number, switch):
            unshare(NEW_NETWORK)
            ip(
                f"link add name uplink type veth peer name port{number} netns {switch.pid}",
                f"address add 192.0.2.{number + 1}/24 dev uplink",
                "link set dev uplink up",
                "link set dev lo up",
            )
            switch.plug_in(number)
            with contextlib.ExitStack() as ranks:
                for rank in hosts[number]:
                    exitcode = (exitcodes or {}).get(rank, 0)
                    ranks.enter_context(child(be_rank, rank, exitcode=exitcode))

        def be_network():
            switch = Switch()
            with contextlib.ExitStack() as started:
                for number in range(len(hosts)):
                    started.enter_context(child(be_host, number, switch))

        run_in_child(be_network)


class Switch:
    """Moves this process into new user and network namespaces, which have only a bridge."""

    def __init__(self):
        user, group, self.pid = os.geteuid(), os.getegid(), os.getpid()
        unshare(NEW_USER | NEW_NETWORK)
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        ip("link add name switch type bridge", "link set dev switch up")

    def plug_in(self, number):
        def connect():
            with open(f"/proc/{self.pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), NEW_NETWORK) == 0
            ip(f"link set dev port{number} master switch up")

        run_in_child(connect)
