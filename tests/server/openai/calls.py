"""Calls through OpenAI's own client to a test's server."""

import codecs
import json
import time

import openai
import pytest

# The client calls completions deprecated.
QUIET = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
ASK = [{"role": "user", "content": "What is the capital of France?"}]
IDS = {"return_token_ids": True}


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def finished(client, batch):
    deadline = time.monotonic() + 120
    while batch.status in ("in_progress", "cancelling") and time.monotonic() < deadline:
        time.sleep(0.02)
        batch = client.batches.retrieve(batch.id)
    return batch


def start_batch(client, url, bodies):
    lines = [
        json.dumps({"custom_id": str(index), "method": "POST", "url": url, "body": body})
        for index, body in enumerate(bodies)
    ]
    content = codecs.BOM_UTF8 + "\r\n\r\n".join(lines).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def records(client, file_id):
    lines = map(json.loads, client.files.content(file_id).content.splitlines())
    return {int(each["custom_id"]): each for each in lines}
