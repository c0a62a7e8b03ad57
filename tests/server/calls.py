"""Plain HTTP calls to a test's own server, without our client."""

import time

import httpx

from tests.tiny import state_of

_TLS = httpx.create_ssl_context(trust_env=False)  # or each call would load the certificates again
BINARY = {"Content-Type": "application/octet-stream"}


def call(server, path, body=None, **options):
    method = "GET" if body is None and "content" not in options else "POST"
    return httpx.request(
        method, server.url + path, json=body, trust_env=False, verify=_TLS, timeout=60, **options
    )


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def wait_for(is_so):
    while not is_so():  # pytest-timeout bounds it
        time.sleep(0.01)


def num_unfinished(server):
    state = state_of(server)
    return state["num_running_reqs"] + state["num_waiting_reqs"]
