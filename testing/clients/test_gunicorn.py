"""gunicorn behind the proxy: a 500 after the effect never leads to a second effect."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import stripe
from test_stripe import CHARGE, charges

WAIT = 120


@contextlib.contextmanager
def gunicorn(ledger, timeout=WAIT):
    """Runs failing_app.py, which adds each charge's key to the ledger, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = [
            f"--bind=fd://{listener.fileno()}",
            f"--timeout={timeout}",
            f"--pythonpath={Path(__file__).resolve().parent}",
            "--preload",
            "--no-control-socket",
        ]
        process = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *flags, "failing_app"],
            cwd=ledger.parent,
            env={**os.environ, "CHARGES": str(ledger)},
            pass_fds=[listener.fileno()],
        )
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield address
    finally:
        # Killing it would orphan its worker.
        process.send_signal(signal.SIGQUIT)
        process.wait(WAIT)


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "charges"


@pytest.mark.parametrize(
    ("path", "timeout"),
    [("/hang", 3), ("/raise", WAIT)],
    ids=["worker timeout", "exception"],
)
def test_a_failure_after_the_effect_holds_the_key(start_proxy, ledger, path, timeout):
    with gunicorn(ledger, timeout) as upstream:
        url, key = f"http://{start_proxy(upstream)}{path}", {"Idempotency-Key": "k"}
        first = requests.post(url, json=CHARGE, headers=key, timeout=WAIT)
        retry = requests.post(url, json=CHARGE, headers=key, timeout=WAIT)
    assert (first.status_code, first.headers["Content-Type"]) == (500, "text/html")
    assert "<title>Internal Server Error</title>" in first.text
    assert ledger.read_text().split() == ["k"]
    assert retry.status_code == 500
    problem = retry.json()
    assert (problem["code"], problem["original_status"]) == ("outcome_unknown", 500)


@pytest.mark.parametrize(
    "config", ["", '[defaults]\ndialect = "stripe"'], ids=["defaults", "stripe dialect"]
)
def test_one_call_of_stripes_sdk_makes_one_charge(start_proxy, ledger, config):
    with gunicorn(ledger) as upstream, pytest.raises(stripe.APIError) as raised:
        charges(start_proxy(upstream, config)).create(CHARGE)
    assert len(ledger.read_text().split()) == 1
    # Only a retry gets this code, so the SDK did retry.
    body = raised.value.json_body
    code = body.get("error", body)["code"]
    assert (raised.value.http_status, code) == (500, "outcome_unknown")
