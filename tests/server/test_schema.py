"""Schemathesis sends what the OpenAPI spec allows, and what it forbids."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from tests.ranks import free_port
from tests.tiny import assert_idle

SETTINGS = hypothesis.settings(
    max_examples=12, deadline=None, derandomize=True, database=None,
    phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
# After these, later requests would wait, or all be refused.
UNDONE_BY = {
    "/pause_generation": lambda server: server.continue_generation(),
    "/pause": lambda server: server.continue_generation(),
    "/release_memory_occupation": lambda server: server.resume_memory_occupation(),
}


def keep_at_home(case, folder, scratch):
    """The server must not call a host, or read or write a folder, that was made up."""
    if isinstance(case.body, dict):
        safe = {"master_address": "127.0.0.1", "master_port": free_port(), "timeout": 0.01}
        safe = safe if "master_address" in case.body else {}
        safe |= {"model_path": str(folder)} if isinstance(case.body.get("model_path"), str) else {}
        if case.path.endswith("/load_lora_adapter"):
            safe |= {"lora_path": str(folder)}
        if case.path == "/pull_weights":
            safe |= {"source_dir": str(folder), "local_checkpoint_dir": str(scratch / "pulled")}
        case.body = case.body | safe


def fuzz(server, folder, settings=SETTINGS):
    """Return the statuses that came back."""
    statuses = []
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    for operation in (each.ok() for each in schema.get_all_operations()):
        kinds = [
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        ]

        @settings
        @hypothesis.given(hypothesis.strategies.one_of(kinds))
        def send(case):
            keep_at_home(case, folder, server.service.scratch)
            response = case.call(timeout=120)
            case.validate_response(response, checks=[not_a_server_error])
            assert b"InternalError" not in response.content  # as within a stream
            statuses.append(response.status_code)
            if case.path == "/begin_weight_update" and response.status_code == 200:
                server.end_weight_update(partial=True)
            if case.path == "/weights_checker" and response.status_code == 200:
                server.update_weights_from_disk(folder)
            UNDONE_BY.get(case.path, lambda _: None)(server)

        send()
    return statuses


@pytest.mark.filterwarnings("ignore")
def test_no_request_gets_a_5xx(serve_on_threads, tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ tools }}{{ messages }}")
    server = serve_on_threads(
        tiny, context_length=32, max_batch_size=16, enable_weights_cpu_backup=True,
        profile_dir=tmp_path, chat_template=template, tool_call_parser="qwen",
    )  # fmt: skip
    statuses = fuzz(server, tiny.path)
    assert min(statuses.count(200), statuses.count(400)) > 50
    tiny.assert_greedy(server.generate("a", {"temperature": 0}, return_logprob=True))
    assert_idle(server)
