"""Starts the binaries that ONCEWARD_BIN and GRPC_SERVER_BIN name, on loopback ports of their own choosing."""

import itertools
import os
import re
import subprocess
import time
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Both clients would send even loopback traffic through a proxy that the environment names."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def start(tmp_path):
    """Runs the binary that a variable names, and gives the address that it listens on."""
    processes = []
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("ONCEWARD_")
    }

    def run(variable, *arguments):
        binary = Path(os.environ.get(variable, "")).resolve()
        assert binary.is_file(), f"set {variable} to the path of the built binary"
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [binary, *arguments],
                cwd=tmp_path,
                env=environment,
                stdout=output,
                stderr=output,
            )
        processes.append(process)
        deadline = time.monotonic() + 120
        while not (found := re.search(r"listen\D+([\d.]+:\d+)\s", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        return found[1]

    yield run
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def start_proxy(start, tmp_path):
    """Runs the proxy in front of an address, with this TOML, on a new SQLite file."""
    numbers = itertools.count()

    def run(upstream, config=""):
        file = tmp_path / f"{next(numbers)}.toml"
        file.write_text(config)
        flags = ["--listen=127.0.0.1:0", f"--upstream=http://{upstream}"]
        return start("ONCEWARD_BIN", "proxy", f"--config={file}", *flags)

    return run
