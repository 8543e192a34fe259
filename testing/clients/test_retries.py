"""Real clients retry by themselves after a lost response, and get the replay under default settings."""

import json
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import openai
import pytest
import stripe
import urllib3
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from lossy_link import LossyLink

NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen %s;
        location / {
            proxy_pass http://%s;
            proxy_set_header Host $host;
            proxy_set_header X-Request-ID $request_id;
            proxy_set_header X-Request-Start t=$msec;
            proxy_set_header X-Real-IP $remote_addr;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_set_header X-Original-URI $request_uri;
            proxy_set_header Forwarded "for=\\"$remote_addr:$remote_port\\";host=$host";
        }
    }
}
"""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.runs += 1
        self.answer({"id": f"run_{self.server.runs}"})

    def do_GET(self):
        self.answer({"keys": self.server.jwks})

    def answer(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Request-Id", f"req_{self.server.runs}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs, server.address = 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(api, start_proxy):
    return start_proxy(api.address)


@pytest.fixture
def nginx(proxy, tmp_path):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    assert program, "install nginx"
    # The port stays reserved, and nginx may listen on it all the same.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        host, port = holder.getsockname()
        (tmp_path / "nginx.conf").write_text(NGINX % (f"{host}:{port}", proxy))
        command = [program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        process = subprocess.Popen(command)
        try:
            while True:
                assert process.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex((host, port)) == 0:
                        break
                time.sleep(0.02)
            yield f"{host}:{port}"
        finally:
            process.kill()
            process.wait()


def test_stripe_with_its_telemetry_on(api, proxy, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", True)
    link = LossyLink(proxy)
    bases = dict.fromkeys(["api", "connect", "files"], f"http://{link.address}")
    client = stripe.StripeClient("sk_test_mock", base_addresses=bases)
    charge = client.v1.charges.create(
        {"amount": 500, "currency": "eur"}, {"max_network_retries": 2}
    )
    assert charge.last_response.headers["Idempotent-Replayed"] == "true"
    assert (charge.id, api.runs, len(link.lost)) == ("run_1", 1, 1)


def test_openai(api, proxy):
    link = LossyLink(proxy)
    client = openai.OpenAI(api_key="sk-mock", base_url=f"http://{link.address}/v1")
    response = client.chat.completions.with_raw_response.create(
        model="mock",
        messages=[{"role": "user", "content": "hello"}],
        extra_headers={"Idempotency-Key": "chat-7"},
    )
    assert response.http_request.headers["X-Stainless-Retry-Count"] == "1"
    assert response.headers["Idempotent-Replayed"] == "true"
    assert (response.parse().id, api.runs) == ("run_1", 1)


def test_urllib3_through_nginx(api, nginx):
    response = urllib3.request(
        "POST",
        f"http://{LossyLink(nginx).address}/pay?source=test",
        json={"amount": 500},
        headers={"Idempotency-Key": "order-7", "Host": "shop.example"},
        retries=urllib3.Retry(2, allowed_methods=None),
        timeout=120,
    )
    assert len(response.retries.history) == 1
    assert response.headers["Idempotent-Replayed"] == "true"
    assert (response.json(), api.runs) == ({"id": "run_1"}, 1)


def test_tokens_from_pyjwt_are_held_to_their_keys_algorithm(api, start_proxy):
    shared = rsa.generate_private_key(65537, 2048)
    keys = {
        "RS256": shared,
        "PS512": rsa.generate_private_key(65537, 2048),
        "ES256": ec.generate_private_key(ec.SECP256R1()),
        "ES384": ec.generate_private_key(ec.SECP384R1()),
        "EdDSA": ed25519.Ed25519PrivateKey.generate(),
    }
    api.jwks = [
        jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True)
        | {"kid": name, "alg": name}
        for name, key in keys.items()
    ]
    settings = f'jwks_url = "http://{api.address}/keys", issuer = "i", audience = "a"'
    proxy = start_proxy(api.address, f"defaults.scope.jwt = {{ {settings} }}")

    def send(key, algorithm, kid):
        claims = {"iss": "i", "aud": "a", "sub": "ann", "exp": time.time() + 600}
        token = jwt.encode(claims, jwt.Key.load(key, algorithm), headers={"kid": kid})
        headers = {"Idempotency-Key": "k", "Authorization": f"Bearer {token}"}
        return urllib3.request(
            "POST", f"http://{proxy}/pay", json={}, headers=headers, timeout=120
        )

    for name, key in keys.items():
        assert send(key, name, name).json() == {"id": "run_1"}
    assert send(shared, "RS512", "RS256").status == 401
