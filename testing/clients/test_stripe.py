"""Stripe's own SDK against the proxy, in front of a mock API."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import stripe
from lossy_link import LossyLink

CHARGE = {"amount": 500, "currency": "eur"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        api = self.server
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        api.keys.append(self.headers["Idempotency-Key"])
        api.started.set()
        assert api.may_answer.wait(120)
        if api.hangs_up:
            return
        charge = {"id": f"ch_{len(api.keys)}", "object": "charge"}
        body = json.dumps({**charge, "amount": int(form["amount"][0])}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def api():
    """Each of its `keys` is one execution."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.hangs_up = [], False
        server.started, server.may_answer = threading.Event(), threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture
def proxy(api, start_proxy):
    config = '[defaults]\ndialect = "stripe"'
    return start_proxy(f"127.0.0.1:{api.server_port}", config)


def charges(address, retries=2):
    """A client whose every base address is this one."""
    stripe.enable_telemetry = False
    bases = ["api", "connect", "files", "meter_events"]
    return stripe.StripeClient(
        "sk_test_mock",
        base_addresses=dict.fromkeys(bases, f"http://{address}"),
        max_network_retries=retries,
    ).v1.charges


def test_a_lost_response_ends_in_one_execution_and_the_same_object(api, proxy):
    link = LossyLink(proxy)
    charge = charges(link.address).create(CHARGE)
    assert link.lost[0].startswith(b"HTTP/1.1 200")
    assert (charge.id, charge.amount, len(api.keys)) == ("ch_1", 500, 1)
    assert charge.last_response.headers["Idempotent-Replayed"] == "true"


def test_changed_parameters_raise_the_idempotency_error(api, proxy):
    client, key = charges(proxy), {"idempotency_key": "order-7"}
    first = client.create(CHARGE, key)
    with pytest.raises(stripe.IdempotencyError):
        client.create({**CHARGE, "amount": 501}, key)
    assert client.create(dict(reversed(CHARGE.items())), key).id == first.id
    assert api.keys == ["order-7"]


def test_a_duplicate_in_flight_is_told_that_its_key_is_in_use(api, proxy):
    key = {"idempotency_key": "order-7"}
    api.may_answer.clear()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(charges(proxy).create, CHARGE, key)
        assert api.started.wait(120)
        with pytest.raises(stripe.StripeError) as raised:
            charges(proxy, retries=0).create(CHARGE, key)
        api.may_answer.set()
    assert raised.value.error.code == "idempotency_key_in_use"
    assert raised.value.headers["Stripe-Should-Retry"] == "true"
    assert (first.result().id, len(api.keys)) == ("ch_1", 1)


def test_the_sdk_does_not_retry_an_unknown_outcome(api, proxy):
    api.hangs_up = True
    with pytest.raises(stripe.APIError) as raised:
        charges(proxy).create(CHARGE)
    # A retry would have got 500.
    assert (raised.value.http_status, len(api.keys)) == (502, 1)
    assert raised.value.error.code == "outcome_unknown"
