"""A grpcio server behind the proxy: an error after the effect never leads to a second effect."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

WAIT = 120
MAX_REPLY = 1024
YEAR = 365 * 24 * 3600


class Bank:
    """Each method makes a charge before anything else."""

    def __init__(self):
        self.charges = 0
        self.may_answer = threading.Event()
        self.had_deadline = self.was_cancelled = None

    def throw(self, _request, _context):
        self.charges += 1
        raise RuntimeError("the receipt could not be sent")

    def oversize(self, _request, _context):
        self.charges += 1
        return bytes(2 * MAX_REPLY)

    def stall(self, _request, context):
        self.charges += 1
        # grpcio reports the lack of a deadline as one in the far future.
        remaining = context.time_remaining()
        self.had_deadline = remaining is not None and remaining < YEAR
        assert self.may_answer.wait(WAIT)
        self.was_cancelled = not context.is_active()
        return b"receipt"


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def call(bank, start_proxy):
    """Calls a method of the bank through the proxy, always with the same key."""
    methods = {
        method.__name__: grpc.unary_unary_rpc_method_handler(method)
        for method in [bank.throw, bank.oversize, bank.stall]
    }
    server = grpc.server(
        ThreadPoolExecutor(2),
        [grpc.method_handlers_generic_handler("bank.Bank", methods)],
        options=[("grpc.max_send_message_length", MAX_REPLY)],
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with grpc.insecure_channel(start_proxy(f"127.0.0.1:{port}")) as channel:

            def send(method, timeout=WAIT):
                stub = channel.unary_unary(f"/bank.Bank/{method}")
                return stub.with_call(b"", timeout, [("idempotency-key", "k")])

            yield send
    finally:
        bank.may_answer.set()
        server.stop(None)


def trailer(error, name):
    return dict(error.trailing_metadata()).get(name)


def once_settled(send):
    """Retries for as long as the first call is in progress."""
    deadline = time.monotonic() + WAIT
    while True:
        try:
            return send()
        except grpc.RpcError as error:
            in_progress = trailer(error, "idempotency-code") == "in_progress"
            if not in_progress or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("method", "status", "details"),
    [
        ("throw", grpc.StatusCode.UNKNOWN, "Exception calling application"),
        ("oversize", grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max"),
    ],
    ids=["exception", "oversized reply"],
)
def test_an_error_after_the_effect_holds_the_key(bank, call, method, status, details):
    with pytest.raises(grpc.RpcError) as first:
        call(method)
    with pytest.raises(grpc.RpcError) as retry:
        call(method)
    assert first.value.code() == status
    assert details in first.value.details()
    assert trailer(first.value, "idempotency-code") is None
    assert bank.charges == 1
    assert retry.value.code() == grpc.StatusCode.UNKNOWN
    assert trailer(retry.value, "idempotency-code") == "outcome_unknown"
    assert trailer(retry.value, "idempotency-original-status") == str(status.value[0])


def test_a_clients_deadline_does_not_reach_the_upstream(bank, call):
    with pytest.raises(grpc.RpcError) as first:
        call("stall", timeout=1)
    # On a busy machine the deadline may pass before the request has left.
    deadline = time.monotonic() + WAIT
    while bank.had_deadline is None:
        assert time.monotonic() < deadline
        with contextlib.suppress(grpc.RpcError):
            call("stall", timeout=1)
    assert not bank.had_deadline
    assert first.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED

    # This retry follows the cancellation on one connection, so the proxy has seen both before the upstream answers.
    with pytest.raises(grpc.RpcError) as early:
        call("stall")
    assert trailer(early.value, "idempotency-code") == "in_progress"

    bank.may_answer.set()
    reply, retry = once_settled(lambda: call("stall"))
    assert (reply, bank.charges, bank.was_cancelled) == (b"receipt", 1, False)
    assert ("idempotent-replayed", "true") in retry.initial_metadata()
