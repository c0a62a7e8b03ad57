"""Episodes, held to transformers' forward pass and to the prompts of a plain request."""

import asyncio
import copy
import random
from itertools import compress

import agents
import anthropic
import httpx
import openai
import pytest
import torch

import sidecar
from sidecar import training
from sidecar.server.episodes import episode as one_episode
from sidecar.server.episodes import registry
from tests.server.agents.scripted import ASK, KEY, TOOLS, WORD, thought
from tests.server.agents.test_apis import MESSAGE_TOOLS, RESPONSE_TOOLS, SEPARATE
from tests.tiny import Tiny
from tests.weights.adapters import adapted

pytestmark = pytest.mark.xdist_group("agents")

# Spaced as no template would write it.
CALL = '<tool_call>{"arguments":{"n":1},"name":"add"}</tool_call>'
ANSWERS = (thought(f"Bu{WORD}") + CALL, f"Fi{WORD}.")


def sampled(trajectory):
    return [*compress(trajectory.token_ids, trajectory.mask)]


def assert_rescored(tiny, trajectory, temperature=1.0):
    ids, mask = torch.tensor(trajectory.token_ids), torch.tensor(trajectory.mask, dtype=bool)
    rows = (tiny.logits(trajectory.token_ids)[:-1] / temperature).log_softmax(1)
    expected = rows.gather(1, ids[1:, None])[mask[1:], 0]
    assert (torch.tensor(trajectory.logprobs)[mask] - expected).abs().max() < 1e-4
    (ours,) = training.logprobs(tiny.model, [trajectory])  # which must find the temperature
    assert (ours - expected).abs().max() < 1e-4
    assert [each is not None for each in trajectory.weight_versions] == mask.tolist()


def chat(client, messages=ASK, **arguments):
    return client.chat.completions.create(model="any", messages=messages, **arguments)


def by_chat(server, episode):
    client = server.openai(episode)
    answer = chat(client, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "2"}
    list(chat(client, [*ASK, answer, result], tools=TOOLS, stream=True))


def by_responses(server, episode):
    create = server.openai(episode).responses.create
    first = [*create(model="x", input=ASK, tools=RESPONSE_TOOLS, stream=True)][-1].response
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "2"}
    create(model="x", input=[result], tools=RESPONSE_TOOLS, previous_response_id=first.id)


def by_messages(server, episode):
    messages = server.anthropic(episode).messages
    arguments = {"model": "x", "tools": MESSAGE_TOOLS, "max_tokens": 99}
    with messages.stream(messages=ASK, **arguments) as stream:
        blocks = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": blocks[1].id, "content": "2"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    messages.create(messages=ASK + turns, **arguments)


@pytest.mark.parametrize("harness", [by_chat, by_responses, by_messages])
def test_a_tool_loop_is_one_trajectory_of_the_sampled_ids(server, tiny, harness):
    said = server.will_say(*ANSWERS)
    with server.open_episode({"temperature": 0.7}) as episode:
        harness(server, episode)
    (trajectory,) = episode.trajectories()
    assert sampled(trajectory) == said[0] + said[1]
    assert_rescored(tiny, trajectory, 0.7)
    text = server.tokenizer.decode(trajectory.token_ids)
    assert server.tokenizer.encode(text) != trajectory.token_ids
    assert text.endswith(
        f"{ANSWERS[0]}<|im_end|>\n<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n"
        f"<|im_start|>assistant\n{ANSWERS[1]}<|im_end|>"
    )
    assert [(each["parent"], each["finish_reason"]) for each in episode.turns()] == [
        (None, "tool_calls"), (0, "stop")
    ]  # fmt: skip


@pytest.mark.parametrize("seed", range(2))
def test_whatever_a_harness_does_each_sample_is_in_one_mask(server, tiny, seed):
    """It retries, branches, rewrites, starts sub-agents, and has answers cut off."""
    rng, histories, samples = random.Random(seed), [ASK], []
    with server.open_episode() as episode, server.openai(episode) as client:
        for step in range(20):
            messages = copy.deepcopy(rng.choice(histories[-3:]))
            if rng.random() < 0.15:
                rng.choice(messages)["content"] += " edited"
            elif rng.random() < 0.1:
                messages = [{"role": "user", "content": f"Sub-task {step}"}]
            server.will_say(thought(f"t{step}") * (rng.random() < 0.4) + f"{WORD}{step % 2}. End")
            end = rng.choice([{}, {}, {}, {"stop": "."}, {"max_tokens": 3}])
            extra = {"return_token_ids": True, "separate_reasoning": bool(seed)}
            choices = chat(
                client, messages, n=rng.choice([1, 1, 2]), extra_body=extra, **end
            ).choices
            assert server.last_prompt == server.rendered(messages)
            samples += [(each.prompt_token_ids, each.token_ids) for each in choices]
            reply = {"role": rng.choice(["user", "tool", "tool"]), "content": f"r{step}"}
            histories.append([*messages, choices[0].message.to_dict(), reply])
    trajectories, turns = episode.trajectories(), episode.turns()
    for turn, (prompt, output) in zip(turns, samples, strict=True):
        ids, mask, *_ = trajectories[turn["trajectory"]]
        assert (ids[: turn["start"]], ids[turn["start"] : turn["end"]]) == (prompt, output)
        assert all(mask[turn["start"] : turn["end"]])
    assert sum(sum(each.mask) for each in trajectories) == sum(len(ids) for _, ids in samples)
    assert 1 < len(trajectories) < len(turns)
    for each in trajectories:
        assert_rescored(tiny, each)


@pytest.mark.parametrize("extra", [{}, SEPARATE])
@pytest.mark.parametrize("role, num_trajectories", [("tool", 1), ("user", 2)])
def test_a_template_that_drops_reasoning_starts_a_trajectory(server, extra, role, num_trajectories):
    server.will_say(thought("Secret") + "A", "B")
    with server.open_episode() as episode, server.openai(episode) as client:
        answer = chat(client, extra_body=extra).choices[0].message
        chat(client, [*ASK, answer, {"role": role, "content": "On"}], extra_body=extra)
    assert len(episode.trajectories()) == num_trajectories
    assert ("Secret" in server.last_prompt) == (role == "tool")


@pytest.mark.parametrize("kept, num_trajectories", [("Hm", 1), ("Other", 2), (None, 2)])
def test_a_thought_may_be_moved_out_of_the_content(server, kept, num_trajectories):
    server.will_say(thought("Hm") + "A", "B")
    answer = {"role": "assistant", "content": "A", "reasoning_content": kept}
    with server.open_episode() as episode, server.openai(episode) as client:
        chat(client)
        chat(client, [*ASK, answer, {"role": "tool", "content": "On"}])
    assert len(episode.trajectories()) == num_trajectories


def test_the_episode_decides_how_to_sample(server, tiny):
    with server.open_episode({"max_new_tokens": 6}) as episode:
        chat(server.openai(episode), temperature=0, top_p=0.1, seed=1, n=2, max_tokens=9)
    with pytest.warns(UserWarning, match="agent's seed, temperature, top_p"):
        first, second = episode.trajectories()
    assert sampled(first) != sampled(second) and len(sampled(first)) == 6
    assert_rescored(tiny, first)


def test_the_episode_decides_the_adapter(tiny, serve_on_threads, tmp_path):
    policy = adapted(tiny)
    policy.model.save_pretrained(tmp_path)
    server = serve_on_threads(tiny, enable_lora=True, lora_paths={"mine": str(tmp_path)})
    with server.open_episode(lora_path="mine") as episode:
        client = openai.OpenAI(base_url=episode.openai_base_url, api_key="none")
        assert chat(client, max_tokens=4).model == "mine"
        assert [each.id for each in client.models.list()] == ["mine"]
    assert_rescored(policy, *episode.trajectories())
    with server.open_episode() as episode:
        client = client.with_options(base_url=episode.openai_base_url)
        for field in ("model", "lora_path"):
            with pytest.raises(openai.BadRequestError, match=f"{field}: it names an adapter"):
                chat(client, extra_body={field: "mine"})


def test_a_seed_repeats_an_episode_and_not_its_retries(server):
    def run():
        with server.open_episode({"sampling_seed": 1}) as episode, server.openai(episode) as client:
            for _ in range(3):
                chat(client, max_tokens=6)
        return [tuple(sampled(each)) for each in episode.trajectories()]

    assert len({*(samples := run())}) == 3 and run() == samples


def test_answers_that_the_agent_begins_are_one_trajectory(server, tiny):
    said, begun = server.will_say(f" a{WORD}", f" b{WORD}"), {"role": "assistant", "content": "So"}
    with server.open_episode() as episode, server.anthropic(episode) as client:
        first = client.messages.create(model="x", max_tokens=9, messages=[*ASK, begun])
        answer = begun | {"content": f"So{first.content[0].text}"}
        client.messages.create(model="x", max_tokens=9, messages=[*ASK, answer, *ASK, begun])
    (trajectory,) = episode.trajectories()
    assert sampled(trajectory) == said[0] + said[1]
    assert server.tokenizer.decode(trajectory.token_ids).endswith(f"So b{WORD}<|im_end|>")
    assert_rescored(tiny, trajectory)


def test_weights_may_change_within_a_turn(server, tiny):
    with server.open_episode() as episode, server.openai(episode) as client:
        server.update_weights_from_model(tiny.model, weight_version="old")
        stream = chat(client, stream=True, max_tokens=150, extra_body={"ignore_eos": True})
        assert next(stream) and next(stream)
        server.pause_generation("retract")
        server.update_weights_from_model(tiny.model, weight_version="new")
        server.continue_generation()
        spans = [*stream][-1].choices[0].weight_versions
    versions = [*filter(None, episode.trajectories()[0].weight_versions)]
    assert versions == [
        each["version"] for each in spans for _ in range(each["start"], each["end"])
    ]
    assert (len(versions), versions[0]) == (150, "old")


def test_a_forced_token_is_not_in_the_mask(server):
    server.will_say("<think>abcd")
    with server.open_episode({"thinking_budget": 2}) as episode:
        reply = chat(server.openai(episode))
    assert reply.choices[0].message.content == "<think>ab</think>d"
    assert server.tokenizer.decode(sampled(*episode.trajectories())) == "<think>abd<|im_end|>"


def test_what_was_aborted_or_left_is_not_recorded(server):
    with server.open_episode() as episode, server.openai(episode) as client:
        with chat(client, stream=True, extra_body={"ignore_eos": True}) as left:
            assert next(left) and next(left)
        server.pause_generation("in_place")
        aborted = chat(client, stream=True)
        server.abort_request(abort_all=True)
        server.continue_generation()
        with pytest.raises(openai.APIError, match="aborted"):
            list(aborted)
        (said,) = server.will_say("Again")
        chat(client)
    with pytest.warns(UserWarning, match="lack samples"):
        assert [*map(sampled, episode.trajectories())] == [said]


def test_an_unchanged_agent_is_trained(server, tiny, run):
    """Its tool pays for one argument. The calls are strict, and the model is random."""

    @agents.function_tool
    def pick(is_left: bool) -> str:
        """Picks."""
        return "paid" if is_left else "no"

    settings = agents.ModelSettings(
        tool_choice="required", parallel_tool_calls=False, reasoning={"effort": "none"}
    )
    agent = agents.Agent("picker", tools=[pick], model_settings=settings)

    async def rollout(seed):
        with server.open_episode({"sampling_seed": seed}) as episode:
            result = await agents.Runner.run(agent, "Pick.", run_config=server.run_config(episode))
        (trajectory,) = episode.trajectories()
        return trajectory, float(result.new_items[1].output == "paid")

    async def group():
        return zip(*await asyncio.gather(*(rollout(seed) for seed in range(4))), strict=True)

    policy = Tiny(copy.deepcopy(tiny.model), tiny.path)
    # With one feature that is the same for all tokens, it is undecided, and its answers are short.
    policy.model.get_input_embeddings().weight.data[:, 0] = 100
    policy.model.lm_head.weight.data[:, 0] = 0
    policy.model.lm_head.weight.data[server.tokenizer.eos_token_id, 0] = 0.8
    optimizer = torch.optim.SGD(policy.model.parameters(), lr=0.05)
    mean_rewards = []
    for step in range(3):
        server.update_weights_from_model(policy.model, weight_version=f"step {step}")
        trajectories, rewards = run(group())
        rows = training.logprobs(policy.model, trajectories)
        for row, each in zip(rows, trajectories, strict=True):
            assert row.tolist() == pytest.approx([*compress(each.logprobs, each.mask)], abs=1e-4)
            assert {*each.weight_versions} == {None, f"step {step}"}
            assert_rescored(policy, each)
        rewards = torch.tensor(rewards)
        mean_rewards.append(rewards.mean().item())
        (torch.stack([row.sum() for row in rows]) @ (rewards.mean() - rewards) / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
    server.update_weights_from_model(tiny.model)
    assert mean_rewards[0] < mean_rewards[-1]


def test_limits_refuse_and_lose_nothing(server, monkeypatch):
    def send():
        return chat(client, max_tokens=1)

    with server.open_episode() as episode, server.openai(episode) as client:
        size = send().usage.total_tokens
        for module, name, value, error in (
            (one_episode, "MAX_TURNS", 1, openai.BadRequestError),
            (one_episode, "MAX_TOKENS", 2 * size - 1, openai.BadRequestError),
            (registry, "MAX_TOKENS", 2 * size - 1, openai.RateLimitError),
        ):
            with monkeypatch.context() as patch, pytest.raises(error, match=f" {value} "):
                patch.setattr(module, name, value)
                send()
        with (
            monkeypatch.context() as patch,
            pytest.raises(sidecar.RequestError, match="1 episodes"),
        ):
            patch.setattr(registry, "MAX_EPISODES", 1)
            server.open_episode()
    assert len(episode.turns()) == 1
    monkeypatch.setattr(registry, "MAX_TOKENS", size)
    forgotten = server.open_episode()
    chat(server.openai(forgotten), max_tokens=1)
    monkeypatch.setattr(registry, "IDLE_S", 0)
    server.open_episode().close()
    with pytest.raises(sidecar.RequestError, match="no open episode"):
        forgotten.turns()


def test_a_closed_episodes_urls_are_gone(server):
    with server.open_episode() as episode:
        assert server.openai(episode).models.list().data
    with pytest.raises(openai.NotFoundError, match="episode_id"):
        chat(server.openai(episode))
    with pytest.raises(anthropic.NotFoundError, match="episode_id"):
        server.anthropic(episode).messages.count_tokens(model="x", messages=ASK)


def test_an_episodes_url_is_the_key_to_its_own_routes_alone(server):
    with server.open_episode() as episode, httpx.Client(base_url=server.url) as keyless:
        for path, methods in server.app.openapi()["paths"].items():
            url = path.replace("{episode_id}", "0" * 32)
            for method in methods.keys() if not path.startswith("/health") else ():
                reply = keyless.request(method, url, json={"episode_id": episode.id})
                if url == path:
                    assert reply.status_code == 401, path
                else:
                    assert (reply.status_code, reply.json()["error"]["param"]) == (
                        404,
                        "episode_id",
                    )
        for path in ("/get_episode", "/v1/completions", "/v1/%2e%2e/%2e%2e/%2e%2e/flush_cache"):
            assert keyless.post(episode.anthropic_base_url + path).status_code == 404


@pytest.mark.parametrize(
    "path, body, field",
    [
        ("open", {"sampling_params": {"temperature": -1}}, "temperature"),
        ("open", {"sampling_params": {"n": 2}}, "n"), ("open", {"lora_path": "a"}, "lora_path"),
        ("open", {"sampling_params": 1}, "sampling_params"), ("get", {}, "episode_id"),
        ("get", {"episode_id": "a"}, "episode_id"), ("close", {"episode_id": 1}, "episode_id"),
    ],
)  # fmt: skip
def test_bad_input_names_its_field(server, path, body, field):
    response = httpx.post(f"{server.url}/{path}_episode", json=body, headers={"x-api-key": KEY})
    assert response.is_client_error and response.json()["error"]["param"] == field
