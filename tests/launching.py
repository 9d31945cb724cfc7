"""Real processes on the CPU, started as a user would start them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
}


def start(*words, **options):
    command = [sys.executable, *map(str, words)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=ENVIRONMENT, **pipes | options)


def finish(process, status=0):
    """Its stderr."""
    try:
        _, errors = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == status, errors
    return errors


def torchrun(shares, *words, **options):
    """A launcher for each machine, with that many processes. They join on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = [
        "-m",
        "torch.distributed.run",
        f"--nnodes={len(shares)}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return [
        start(*shared, f"--node-rank={node}", f"--nproc-per-node={count}", *words, **options)
        for node, count in enumerate(shares)
    ]
