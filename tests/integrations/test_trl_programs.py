"""A program as TRL's rollout_func."""

from unittest import mock

import pytest
import torch

import sidecar
from sidecar import lang
from sidecar.integrations.trl import make_rollout_func
from sidecar.lang import engine_backend
from tests.integrations.aborting import abort_next_calls
from tests.integrations.watched import make_tokenizer, make_trainer
from tests.tiny import EOS

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory|rollout_func)")


@pytest.fixture
def trainer_for(start_on_cpu, tiny, tmp_path):
    def make(program, template=None, exact=True, **extras):
        tokenizer = make_tokenizer(tmp_path / "tokenizer")
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        engine = start_on_cpu(tiny, tokenizer_path=str(tmp_path / "tokenizer"))
        tokenizer.chat_template = template or tokenizer.chat_template
        extras["rollout_func"] = make_rollout_func(
            engine, program=lang.function(program), exact=exact
        )
        make.engine = engine
        return make_trainer("grpo", tiny.trained().model, tokenizer, tmp_path, extras=extras)

    return make


@pytest.mark.parametrize("exact", [True, False])
def test_a_trajectorys_logprobs_are_the_trainers_at_every_masked_position(trainer_for, exact):
    def with_a_tool(s, question):
        ends = {"logit_bias": {EOS: 100}, "min_tokens": 2}
        s += lang.user(question) + lang.assistant(lang.gen("call", **ends))
        s += lang.user(f"The tool says {len(s['call'])}.") + lang.assistant(lang.gen("reply"))
        return {"call": s["call"]}

    def reward(call, **_):
        return [float(sum(each.encode()) % 5) for each in call]

    trainer, batches = trainer_for(with_a_tool, exact=exact, reward_funcs=reward), []
    trainer.model.model.rotary_emb.register_forward_hook(
        trls_passes := mock.Mock(return_value=None)
    )
    prepare = trainer._generate_and_score_completions

    @torch.no_grad()
    def checked(inputs):
        batches.append(batch := prepare(inputs))
        ids, mask = (
            torch.cat([batch[f"prompt_{k}"], batch[f"completion_{k}"]], 1) for k in ("ids", "mask")
        )
        count = batch["completion_ids"].shape[1]
        theirs = trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, count)[0]
        is_trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
        assert (theirs - batch["sampling_per_token_logps"])[is_trained].abs().max() < 1e-4
        assert (
            is_trained[:, :3].all()
            and not is_trained[:, 3:30].any()
            and is_trained[:, 30:].any(1).all()
        )
        return batch

    trainer._generate_and_score_completions = checked
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert trls_passes.called != exact
    assert len(batches) == 3 and not torch.equal(before, trainer.model.lm_head.weight)
    assert all(each["sidecar/logprob_gap"] < 1e-4 for each in trainer.state.log_history[:3])


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda s, text: s.user(text + lang.gen(temperature=0.1)), "logprobs at 0.7"),
        (lambda s, text: s.user(text), "sampled no token"),
        (lambda s, text: s.user(text + lang.gen()) or 3, "a dict for the reward"),
    ],
)
def test_what_the_trainer_could_not_follow_is_refused(trainer_for, program, cause):
    with pytest.raises(sidecar.RequestError, match=cause):
        trainer_for(program).train()


def test_turns_follow_the_trainers_template(trainer_for):
    def program(s, text):
        s += lang.user(text) + lang.assistant(lang.gen())

    trainer = trainer_for(program, "{% for m in messages %}[{{ m.content }}]{% endfor %}")
    (ids,) = trainer.rollout_func(["Hi"], trainer)["prompt_ids"]
    assert trainer.processing_class.decode(ids) == "[Hi]"


def test_a_run_whose_only_sample_is_a_cut_stop_trains_on_that_stop(trainer_for):
    def program(s, text):
        s += text + lang.gen(logit_bias={EOS: 100}) + " and more"

    trainer = trainer_for(program)
    rollout = trainer.rollout_func(["Hi"], trainer)
    assert (rollout["completion_ids"], rollout["env_mask"]) == ([[EOS]], [[1]])


def test_an_aborted_turn_is_sampled_again(trainer_for):
    def program(s, text):
        s += text + lang.gen(max_tokens=5, min_tokens=5)

    trainer, ended = trainer_for(program), abort_next_calls(trainer_for.engine)
    assert trainer.rollout_func(["Hi"], trainer)["env_mask"] == [[1] * 5]
    assert ended == [1]


def test_rollouts_share_one_copy_of_the_tokenizer(trainer_for):
    trainer = trainer_for(lambda s, text: s.user(text + lang.gen(max_tokens=1, ignore_eos=True)))
    with mock.patch.object(engine_backend, "Encoder", wraps=engine_backend.Encoder) as made:
        for _ in range(2):
            trainer.rollout_func(["Hi"], trainer)
    assert made.call_count == 1
