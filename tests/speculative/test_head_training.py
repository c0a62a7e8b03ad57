"""The engine trains its draft head on its own rollouts, and saves it."""

import itertools
import json
import random
from array import array

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import sidecar
from sidecar.kv_cache.page_pool import PagePool
from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.runner import draft_training
from sidecar.scheduler.request import Request
from sidecar.speculative.training import budget, folder, lesson, trainer
from sidecar.speculative.training.examples import RolloutLog, batch_arrays, packed
from sidecar.weights.checkpoint.reader import Checkpoint
from tests.eagle_head import Head
from tests.internals import backend_of
from tests.speculative.drafters import ALWAYS, total
from tests.tiny import assert_idle, make_tiny, random_prompt, state_of

NEW_HEAD = {"speculative_algorithm": "EAGLE"}


@pytest.fixture(scope="module")
def few_words(tmp_path_factory):
    """A model whose next token a head can learn to guess within some steps."""
    traits = {"bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 1}
    tiny = make_tiny(tmp_path_factory.mktemp("few-words"), "llama", vocab_size=8, **traits)
    tiny.model.model.embed_tokens.weight.data *= 20  # so that the last token counts most
    tiny.model.save_pretrained(tiny.path)
    return tiny


@pytest.fixture
def ticks(monkeypatch):
    """A made-up clock, on which a training step takes a second. The test may move it too."""
    now, step = [0.0], lesson.Lesson.step

    def timed(*arguments):
        now[0] += 1
        return step(*arguments)

    monkeypatch.setattr(lesson.Lesson, "step", timed)
    monkeypatch.setitem(draft_training.BATCH_TOKENS, "cuda", draft_training.BATCH_TOKENS["cpu"])
    for module in (budget, trainer):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return now


def roll_out(engine, seed=0, count=8, length=30, **params):
    prompts = [[token % 8 for token in random_prompt(5, seed * 100 + i)] for i in range(count)]
    params = {"max_new_tokens": length, "ignore_eos": True, "temperature": 1.0} | params
    return engine.generate(None, params | {"sampling_seed": seed}, prompts)


def weights_of(engine, path):
    return load_file(f"{engine.save_draft_head(path)}/model.safetensors")


def are_same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[x], theirs[x]) for x in ours)


def training_of(engine):
    return state_of(engine)["draft_training"]


class PlainHead(torch.nn.Module):
    """A saved head on transformers' own layer. It runs each chain of drafts from the start."""

    def __init__(self, path):
        super().__init__()
        config = transformers.Qwen3Config.from_pretrained(path, attn_implementation="sdpa")
        hidden, self.window = config.hidden_size, config.sliding_window
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, torch.nn.RMSNorm(hidden, config.rms_norm_eps))
        self.fc = torch.nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = torch.nn.ModuleList([qwen3.Qwen3DecoderLayer(config, 0)])
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        saved = load_file(path / "model.safetensors")
        self.load_state_dict({name.removeprefix("mtp."): each for name, each in saved.items()})

    def next_state(self, embedded, states):
        pairs = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)]
        x, positions = self.fc(torch.cat(pairs, 1))[None], torch.arange(len(states))
        distances = positions[:, None] - positions
        mask = ((distances >= 0) & (distances < self.window))[None, None]
        x = self.layers[0](x, mask, position_embeddings=self.rotary(x, positions[None]))
        return self.norm(x[0, -1:])

    def drafts(self, target, reply, temperature):
        """Within a rollout's whole pages: each one's depth, its state, and the target's."""
        ids = torch.tensor(reply["prompt_ids"] + reply["output_ids"])
        end = (len(ids) - 1) // 16 * 16
        with torch.no_grad():
            states, embedded = target.model(ids[None])[0][0], target.model.embed_tokens(ids)
        for root in range(len(reply["prompt_ids"]), end):
            chain = states[:root]
            for depth, place in enumerate(range(root, min(root + 3, end))):
                chain = torch.cat([chain, self.next_state(embedded[1 : place + 1], chain)])
                yield depth, chain[-1], states[place], temperature


def loss_and_agreements(drafts, output_layer):
    loss, agreements = 0, []
    square = np.mean([state.square().sum() for depth, _, state, _ in drafts if not depth])
    for depth, guess, state, temperature in drafts:
        logits, theirs = (output_layer @ each / temperature for each in (guess, state))
        distance = (logits.softmax(0) - theirs.softmax(0)).abs().sum()
        own = functional.cross_entropy(logits, theirs.softmax(0)).lerp(distance, lesson._L1_SHARE)
        regression = lesson._STATE_WEIGHT * (guess - state).square().sum() / square / 2
        loss += (own * temperature + regression) * lesson._DEPTH_WEIGHT**depth
        agreements += [] if depth else [1 - distance.item() / 2]
    return loss, agreements


def test_a_step_has_the_gradient_of_each_chains_loss(start, tiny, tmp_path, ticks, monkeypatch):
    before = start(tiny, **NEW_HEAD)
    roll_out(before, count=2)
    before.train_draft_head(4)  # or its layer would add nothing
    config = (path := tmp_path / "head") / "config.json"
    before.save_draft_head(path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 9}))

    engine = start(tiny, **NEW_HEAD, speculative_draft_model_path=path)
    plain, drafts, gradients = PlainHead(path), [], []
    for seed, temperature, length in ((1, 1.0, 14), (2, 0.7, 30)):
        (reply,) = roll_out(engine, seed, 1, length, temperature=temperature)
        drafts += plain.drafts(tiny.model, reply, temperature)
    loss, agreements = loss_and_agreements(drafts, tiny.model.lm_head.weight.detach())
    loss.backward()
    monkeypatch.setattr(lesson, "LOGIT_ROWS", 16)
    monkeypatch.setattr(trainer, "_SHALLOW_STEPS", 0)
    for kind in (torch.optim.Muon, torch.optim.Adam):
        record = lambda self: gradients.extend(  # noqa: E731
            each.grad.cpu() for group in self.param_groups for each in group["params"]
        )
        monkeypatch.setattr(kind, "step", record)
    result = engine.train_draft_head(1)

    assert result["tokens"] == result["steps"] * len(agreements)
    assert result["agreement"] == pytest.approx(np.mean(agreements), abs=1e-4)
    first = gradients[: len(gradients) // result["steps"]]
    matrices = [each.grad.flatten() for each in plain.parameters() if each.ndim == 2]
    ours = torch.cat([each.flatten() for each in first if each.ndim == 2]) / lesson._LOSS_SCALE
    torch.testing.assert_close(ours, torch.cat(matrices), rtol=1e-3, atol=1e-3)
    norms = sorted(each.grad.norm().item() for each in plain.parameters() if each.ndim == 1)
    ours = sorted(each.norm().item() / lesson._LOSS_SCALE for each in first if each.ndim == 1)
    assert ours == pytest.approx(norms, rel=1e-3)


def test_a_new_head_learns_and_a_saved_one_goes_on(start, few_words, tmp_path, ticks):
    arguments = NEW_HEAD | ALWAYS | {"skip_tokenizer_init": True}
    engine = start(few_words, **arguments)

    def accepted(engine):
        replies = roll_out(engine, seed=99, temperature=0.0)
        for reply in replies:
            assert reply["output_ids"] == few_words.output_logprobs(reply).argmax(1).tolist()
        engine.flush_cache()
        return total(replies, "spec_num_correct_drafts") / total(replies, "spec_verify_ct")

    before, state = accepted(engine), torch.get_rng_state()
    roll_out(engine, count=32, temperature=0.5)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert engine.train_draft_head(60)["steps"] > 10
    assert torch.equal(torch.get_rng_state(), state)
    assert (after := accepted(engine)) > before + 1

    engine.release_memory_occupation()
    saved = weights_of(engine, tmp_path / "a")
    loaded = start(few_words, **arguments, speculative_draft_model_path=tmp_path / "a")
    assert are_same(weights_of(loaded, tmp_path / "a"), saved)
    assert folder.saved_steps(Checkpoint(tmp_path / "a")) == training_of(engine)["steps"]
    assert accepted(loaded) == after
    assert training_of(loaded)["share"] == 0.05
    assert_idle(loaded)


@pytest.mark.parametrize("way", ["handover", "update", "flush"])
def test_it_trains_within_its_share_before_the_cache_goes(start, tiny, ticks, way):
    engine = start(tiny, **NEW_HEAD, speculative_training_share=0.2)
    for seed in range(2):
        roll_out(engine, seed, count=24)
        ticks[0] += 36
        if way == "handover":
            with engine.handover(tiny.model):
                pass
        else:
            engine.flush_cache() if way == "flush" else engine.update_weights_from_model(tiny.model)
    assert training_of(engine)["seconds"] == training_of(engine)["steps"] == 0.2 * ticks[0]
    tiny.assert_served_by(engine)


def test_time_is_saved_up_until_it_is_enough_for_a_lesson(start_on_cpu, tiny, ticks):
    engine, steps = start_on_cpu(tiny, **NEW_HEAD, speculative_training_share=0.5), []
    for seed, seconds in enumerate([0.5, 1.5, 5, 4]):
        roll_out(engine, seed, count=24, length=14)
        ticks[0] += seconds
        engine.flush_cache()
        steps.append(training_of(engine)["steps"])
    assert steps == [0, 2, 2, 10]


def test_a_head_of_no_use_gets_less_and_less_time(ticks):
    own, shares = budget.TrainingBudget(0.05), []
    for agreement, accepted in [(0.2, 0), (0.3, 0), *[(0.3, 0)] * 4, (0.3, 40), (0.3, 0), (0.4, 0)]:
        own.note_sample(100, accepted)
        ticks[0] += 100
        seconds = own.seconds_due()
        shares.append(seconds / (100 + seconds))
        ticks[0] += seconds
        own.charge(agreement)
    assert shares + [own.share] == pytest.approx([0.05 / x for x in (1, 1, 1, 2, 4, 8, 8, 1, 2, 1)])
    ticks[0] += 7  # a lesson that overruns is paid for
    own.charge(0.5)
    ticks[0] += 95
    assert own.seconds_due() == pytest.approx(-2)


@pytest.mark.parametrize("fault", ["memory", "nan"])
def test_a_failure_spoils_neither_the_head_nor_the_handover(
    start_on_cpu, tiny, tmp_path, ticks, monkeypatch, fault, caplog
):
    engine, step = start_on_cpu(tiny, **NEW_HEAD), lesson.Lesson.step
    before, steps = weights_of(engine, tmp_path), itertools.count()

    def failing(self, inputs, rate):
        if fault == "memory" and next(steps) % 2:
            raise torch.OutOfMemoryError("out of memory")
        return step(self, inputs, rate if fault == "memory" else float("nan"))

    monkeypatch.setattr(lesson.Lesson, "step", failing)
    roll_out(engine, count=2)
    with pytest.raises(sidecar.EngineStateError, match="stays as it was.*(memory|finite)"):
        engine.train_draft_head(3)
    ticks[0] += 1000
    with engine.handover(tiny.model):
        assert "stays as it was" in caplog.text
    assert are_same(weights_of(engine, tmp_path), before)
    tiny.assert_served_by(engine)


def test_a_published_head_is_trained_only_if_asked(start_on_cpu, tiny, tmp_path, ticks):
    (path := tmp_path / "published").mkdir()
    engine = start_on_cpu(
        tiny, **NEW_HEAD, speculative_draft_model_path=Head(tiny.model).save(path)
    )
    before = weights_of(engine, tmp_path / "saved")
    roll_out(engine, count=2)
    ticks[0] += 1000
    engine.flush_cache()
    assert training_of(engine)["steps"] == 0
    roll_out(engine, count=2)
    engine.train_draft_head(3)
    after = weights_of(engine, tmp_path / "saved")
    assert not any(torch.equal(before[name], after[name]) for name in before)
    loaded = start_on_cpu(tiny, **NEW_HEAD, speculative_draft_model_path=tmp_path / "saved")
    assert are_same(weights_of(loaded, tmp_path / "again"), after)
    with pytest.raises(sidecar.RequestError, match="no earlier save"):
        engine.save_draft_head(path)


@pytest.mark.parametrize(
    ("family", "arguments"),
    [("gemma2", {"dtype": "bfloat16"}), ("llama", {"model_impl": "transformers"})],
)
def test_other_output_layers_pass_gradients(start, tinies, tmp_path, ticks, family, arguments):
    engine = start(tinies(family), **NEW_HEAD, **arguments)
    before = weights_of(engine, tmp_path)
    roll_out(engine, count=2)
    engine.train_draft_head(4)
    assert not torch.equal(weights_of(engine, tmp_path)["mtp.fc.weight"], before["mtp.fc.weight"])


def test_a_save_leaves_other_files_and_the_last_save_whole(
    start_on_cpu, tiny, tmp_path, monkeypatch
):
    engine = start_on_cpu(tiny, **NEW_HEAD)
    (notes := tmp_path / "notes.txt").write_text("mine")
    for taken in (tiny.path, tmp_path, notes, notes / "head", "a\0b"):
        with pytest.raises(sidecar.RequestError, match="cannot save the head"):
            engine.save_draft_head(taken)
    assert [*tmp_path.iterdir()] == [notes]

    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError("no space left")

    engine.save_draft_head(path := tmp_path / "head")
    files = {each: each.read_bytes() for each in path.iterdir()}
    monkeypatch.setattr(folder, "save_file", fill_the_disk)
    with pytest.raises(sidecar.RequestError, match="no space"):
        engine.save_draft_head(path)
    assert {each: each.read_bytes() for each in path.iterdir()} == files

    config = json.loads(files[path / "config.json"])
    (path / "config.json").write_text(json.dumps(config | {"sidecar_head_version": 2}))
    with pytest.raises(sidecar.ConfigError, match="sidecar_head_version 2"):
        start_on_cpu(tiny, **NEW_HEAD, speculative_draft_model_path=path)


def test_refusals_name_their_cause(start_on_cpu, cpu_engine, tiny, tmp_path):
    for call in (lambda: cpu_engine.train_draft_head(1), lambda: cpu_engine.save_draft_head("x")):
        with pytest.raises(sidecar.RequestError, match="no draft head"):
            call()
    for seconds in (0, -1, float("nan"), 601, "1", None):
        with pytest.raises(sidecar.RequestError, match="seconds"):
            cpu_engine.train_draft_head(seconds)
    with pytest.raises(sidecar.ConfigError, match="speculative_training_share needs"):
        start_on_cpu(tiny, speculative_algorithm="NGRAM", speculative_training_share=0.1)
    with pytest.raises(sidecar.ConfigError, match="disable_radix_cache"):
        start_on_cpu(tiny, **NEW_HEAD, disable_radix_cache=True)
    engine = start_on_cpu(tiny, **NEW_HEAD, speculative_training_share=0)
    roll_out(engine, count=1)
    engine.release_memory_occupation()
    with pytest.raises(sidecar.EngineStateError, match="no rollout is cached"):
        engine.train_draft_head(1)


def test_servers_train_and_save_within_their_folder(serve_on_threads, tiny, tmp_path, ticks):
    servers = [serve_on_threads(tiny, **NEW_HEAD, draft_head_dir=tmp_path / "in") for _ in "ab"]
    roll_out(servers[1], count=2)
    with sidecar.Router([each.url for each in servers]) as router:
        assert router.train_draft_head(3)["steps"] == 3  # by the one that has rollouts
        assert router.save_draft_head("head") == str(tmp_path / "in" / "head")
    for outside in ("../out", tmp_path / "out"):
        with pytest.raises(sidecar.RequestError, match="folder must lie within"):
            servers[0].save_draft_head(outside)
    assert [each.name for each in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("seed", range(5))
def test_each_cached_output_position_is_scored_once_with_its_own_state(seed):
    rng, pool, log, size = random.Random(seed), PagePool(60), RolloutLog(), 48
    held, wanted = {}, set()  # the sequence up to each slot
    requests = []
    for _ in range(20):
        tokens = array("i", [rng.randrange(2) for _ in range(rng.randint(1, 40))])
        request = Request(EngineRequest("", tokens, SamplingParams(), 0), None)
        request.tokens.extend(rng.randrange(2) for _ in range(rng.randint(1, 120)))
        pages = pool.allocate((len(request.tokens) - 1) // 16)
        for place in range(16 * len(pages)):
            held[pages[place // 16] * 16 + place % 16] = (*request.tokens[: place + 1],)
        pool.retire(request.page_key, pages, 0, len(pages))
        log.add(request)
        requests.append(request)
    for each in requests:
        end = 16 * len(pool.match(each.page_key, len(each.tokens) - 1))
        wanted |= {(*each.tokens[: place + 1],) for place in range(each.prompt_len, end)}

    scored = []
    for batch in packed(log.examples(pool, size), size):
        arrays = batch_arrays(batch, size)
        assert len(arrays["slots"]) == size
        for row in arrays["scored"]:
            read = held[arrays["slots"][row]]
            assert len(read) == arrays["positions"][row] + 1
            scored.append((*read, arrays["next_tokens"][row]))
            assert held[arrays["slots"][row + 1]] == scored[-1]
            assert arrays["examples"][row + arrays["reach"][row]] == arrays["examples"][row]
    assert sorted(scored) == sorted(wanted)


@pytest.mark.gpu
def test_a_lesson_keeps_to_its_memory_and_gives_it_back(start_on_cpu, tinies):
    tiny = tinies("llama", hidden_size=1024, vocab_size=32_000)
    engine = start_on_cpu(tiny, **NEW_HEAD, device="cuda", dtype="bfloat16", max_total_tokens=8192)
    roll_out(engine, count=32, length=100)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    engine.train_draft_head(4)
    spec = backend_of(engine).resolved.speculation.head
    assert torch.cuda.max_memory_allocated() - before < draft_training.training_bytes(
        spec, "cuda", 2
    )
    assert torch.cuda.memory_allocated() - before < 40 * 2**20  # cuBLAS may add a workspace
