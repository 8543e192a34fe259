"""A WSGI application that makes a charge and then fails. Each charge is a line of the file that CHARGES names."""

import os
import threading
from pathlib import Path
from typing import NoReturn
from wsgiref.types import StartResponse, WSGIEnvironment


def application(environ: WSGIEnvironment, _start_response: StartResponse) -> NoReturn:
    environ["wsgi.input"].read()
    with Path(os.environ["CHARGES"]).open("a") as charges:
        print(environ["HTTP_IDEMPOTENCY_KEY"], file=charges)
    if environ["PATH_INFO"] == "/hang":
        threading.Event().wait()
    raise RuntimeError("the receipt could not be sent")
