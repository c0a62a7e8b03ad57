"""Each example takes two steps on tiny models."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.integrations.watched import make_tokenizer
from tests.tiny import make_tiny

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    policy, judge = (tmp_path_factory.mktemp(name) for name in ("policy", "judge"))
    make_tiny(policy, "qwen3-tied")
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    make_tiny(judge, "llama", transformers.AutoModelForSequenceClassification, id2label=labels)
    for folder in (policy, judge):
        make_tokenizer(folder).save_pretrained(folder)
    return ["--steps", "2", "--model", str(policy), "--reward-model", str(judge)]


@pytest.mark.parametrize(
    ("name", "has_judge", "line"),
    [
        ("grpo", False, "logprob gap"),
        ("ppo", True, "sentiment"),
        ("tool_use", False, "mean_reward"),
        ("trl_grpo", False, "sidecar/logprob_gap"),
        ("trl_grpo_lora", True, "rewards/sentiment/mean"),
    ],
)
def test_an_example_in_one_process(arguments, name, has_judge, line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *(arguments if has_judge else arguments[:4])])
    runpy.run_path(str(CHECKOUT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count(line) == 2


def test_dapo_goes_on_from_its_checkpoint(arguments, tmp_path, monkeypatch, capsys):
    main = runpy.run_path(str(CHECKOUT / "examples" / "dapo.py"))["main"]
    main.__globals__["reward"] = lambda row, reply: sum(reply["output_ids"]) % 7  # it cannot add
    for steps in "12":
        more = ["--steps", steps, "--checkpoint", str(tmp_path / "dapo.pt")]
        monkeypatch.setattr(sys, "argv", ["dapo", *arguments[:4], *more])
        main()
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["1", "2"]
    state = torch.load(tmp_path / "dapo.pt")["sampler"]
    assert state["num_rows"] - len(state["pending"]) == 8


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_the_deepspeed_example_under_torchrun(arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = ["-m", "tests.integrations.sharded", "examples/deepspeed_ppo.py"]
    done = subprocess.run(
        [sys.executable, *launcher, *script, *arguments],
        cwd=CHECKOUT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sentiment") == 2
