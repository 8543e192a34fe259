"""grpcio against the tonic example: behind the layer, and bare behind the proxy."""

import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc

EXAMPLES = Path(__file__).resolve().parents[2] / "crates/onceward-http/examples"
CHARGE = "/payments.Payments/Charge"
WAIT = 120


@pytest.fixture(scope="module")
def descriptors(tmp_path_factory):
    file = tmp_path_factory.mktemp("proto") / "payments.binpb"
    flags = [f"-I{EXAMPLES}", "--include_imports", f"--descriptor_set_out={file}"]
    assert protoc.main(["protoc", *flags, "payments.proto"]) == 0
    return file


class Payments:
    def __init__(self, address, descriptors):
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes())
        self.types = message_factory.GetMessages(files.file)
        self.channel = grpc.insecure_channel(address)

    def request(self, **fields):
        return self.types["payments.ChargeRequest"](**fields).SerializeToString()

    def send(self, message, key, **options):
        """The receipt, and whether it is a replay."""
        reply, call = self.channel.unary_unary(CHARGE).with_call(
            message, WAIT, [("idempotency-key", key)], **options
        )
        replayed = ("idempotent-replayed", "true") in call.initial_metadata()
        return self.types["payments.Receipt"].FromString(reply), replayed

    def charge(self, key, **fields):
        return self.send(self.request(**fields), key)

    def executions(self):
        reply = self.channel.unary_unary("/payments.Payments/CountCharges")(b"", WAIT)
        return self.types["payments.Count"].FromString(reply).charges


@pytest.fixture(params=["layer", "proxy", "proxy with descriptors"])
def payments(request, start, start_proxy, descriptors):
    if request.param == "layer":
        address = start("GRPC_SERVER_BIN", "127.0.0.1:0")
    else:
        config = "" if request.param == "proxy" else f"descriptors = '{descriptors}'"
        address = start_proxy(start("GRPC_SERVER_BIN", "127.0.0.1:0", "--bare"), config)
    client = Payments(address, descriptors)
    with client.channel:
        yield client


def refusal(error):
    return error.code(), dict(error.trailing_metadata()).get("idempotency-code")


def test_a_retry_is_replayed(payments):
    receipt, replayed = payments.charge("k", cents=500)
    assert (receipt.cents, replayed) == (500, False)
    assert payments.charge("k", cents=500) == (receipt, True)
    assert payments.executions() == 1


def test_another_message_under_the_key_is_a_mismatch(payments):
    payments.charge("k", cents=500)
    with pytest.raises(grpc.RpcError) as raised:
        payments.charge("k", cents=501)
    expected = (grpc.StatusCode.INVALID_ARGUMENT, "request_mismatch")
    assert (refusal(raised.value), payments.executions()) == (expected, 1)


def test_an_error_frees_the_key(payments):
    with pytest.raises(grpc.RpcError) as raised:
        payments.charge("k", cents=-1)
    assert refusal(raised.value) == (grpc.StatusCode.INVALID_ARGUMENT, None)
    assert not payments.charge("k", cents=500)[1]


def test_fifty_racers_run_once(payments):
    def race(_):
        try:
            return payments.charge("k", cents=500, delay_ms=300)
        except grpc.RpcError as error:
            return refusal(error)

    with ThreadPoolExecutor(50) as pool:
        results = list(pool.map(race, range(50)))
    receipt, _ = payments.charge("k", cents=500, delay_ms=300)
    results.remove((receipt, False))
    in_progress = (grpc.StatusCode.UNAVAILABLE, "in_progress")
    assert all(result in [(receipt, True), in_progress] for result in results)
    assert payments.executions() == 1


@pytest.mark.parametrize("payments", ["layer", "proxy with descriptors"], indirect=True)
def test_map_order_and_compression_make_no_other_request(payments):
    one, other = (payments.request(labels={name: name * 999}) for name in "ab")
    cents = payments.request(cents=500)
    receipt, _ = payments.send(cents + one + other, "k")
    retry = payments.send(other + one + cents, "k", compression=grpc.Compression.Gzip)
    assert retry == (receipt, True)


def test_a_key_on_a_stream_of_requests_is_refused(payments):
    messages = iter([payments.request(cents=500)] * 2)
    with pytest.raises(grpc.RpcError) as raised:
        payments.channel.stream_unary(CHARGE)(
            messages, WAIT, [("idempotency-key", "k")]
        )
    expected = (grpc.StatusCode.INVALID_ARGUMENT, "key_invalid")
    assert (refusal(raised.value), payments.executions()) == (expected, 0)


def test_a_conversation_streams_through_the_proxy(start_proxy):
    echo = grpc.stream_stream_rpc_method_handler(lambda messages, _: messages)
    service = grpc.method_handlers_generic_handler("chat.Chat", {"Echo": echo})
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with grpc.insecure_channel(start_proxy(f"127.0.0.1:{port}")) as channel:
            said = queue.SimpleQueue()
            call = channel.stream_stream("/chat.Chat/Echo")
            heard = call(iter(said.get, None), WAIT)
            for message in [b"one", b"two" * 500_000, b""]:
                said.put(message)
                assert next(heard) == message
            said.put(None)
            assert (list(heard), heard.code()) == ([], grpc.StatusCode.OK)
    finally:
        server.stop(None)
