"""The manual's own examples, read from its pages. They are what must keep working."""

import ast
import inspect
import pkgutil

import pytest

import sidecar
from sidecar.cli.main import make_parser
from tests import surface
from tests.docs.pages import TASKS, Block, blocks, commands
from tests.docs.prelude import make_files, prelude_for
from tests.tiny import SMALL

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|pin_memory|rollout_func)")

# An example that holds one of these does not run here. Its calls are still checked.
NOT_RUN = {
    "dp_size=4": "four GPUs, or servers on other machines",
    "tp_size=4": "four GPUs",
    "process_group=dist.group.WORLD": "several ranks under torchrun",
    "deepspeed.initialize(": "DeepSpeed's launcher",
    "with_sidecar(AsyncGRPOTrainer": "FlashAttention, and a second GPU",
    "with_sidecar(ServerDistillationTrainer": "a whole training run",
    "dist.ProcessGroupNCCL(": "two processes, with a GPU each",
}
EXAMPLES = blocks("python", "py")
RUN = [each for each in EXAMPLES if not any(mark in each.code for mark in NOT_RUN)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    return folder, make_files(folder)


@pytest.fixture
def run(files, serve_on_threads, monkeypatch):
    """Runs an example with small engines on the CPU, and with servers on threads."""
    folder, tiny = files
    engines, start = [], sidecar.Engine.__init__

    def start_small(engine, *given, **arguments):
        start(engine, *given, **SMALL | arguments)
        engines.append(engine)

    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sidecar.Engine, "__init__", start_small)
    monkeypatch.setattr(sidecar, "Runtime", serve_on_threads)
    for hosted in ("OpenAI", "Anthropic"):
        monkeypatch.setattr(sidecar.lang, hosted, lambda *_, **__: pytest.fail("a paid API"))
    yield lambda block: prelude_for(block)(tiny, serve_on_threads).run(block)
    for engine in engines:
        engine.shutdown()


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("block", RUN, ids=str)
def test_an_example_runs(block, run):
    run(block)


def test_each_task_opens_with_a_whole_program_that_is_run():
    assert sorted(each.page.name for each in RUN if each.is_whole_program) == sorted(TASKS)


def check_calls(code):
    """Bind the arguments of each call of ours, and return how many calls that was."""
    nodes, num_calls = [*ast.walk(ast.parse(code))], 0
    ours = {"sidecar": "sidecar", "engine": "sidecar.Engine"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sidecar"):
            ours |= {each.name: f"{node.module}.{each.name}" for each in node.names}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        first, dot, rest = ast.unparse(call.func).partition(".")
        if first in ours and "(" not in rest:
            function = pkgutil.resolve_name(ours[first] + dot + rest)
            signature = inspect.Signature(surface.every_parameter(function))
            signature.bind(*call.args, **{each.arg: each for each in call.keywords if each.arg})
            num_calls += 1
    return num_calls


@pytest.mark.parametrize("mark", NOT_RUN)
def test_an_example_that_cannot_run_here_fits_our_signatures(mark):
    found = [each for each in EXAMPLES if mark in each.code]
    assert len(found) == 1, "each entry of NOT_RUN excuses one example"
    assert check_calls(found[0].code)


@pytest.mark.parametrize(
    "code",
    [
        "sidecar.Engine(name, tp_sise=4)",
        "engine.generate(prompt, return_logprobs=True)",
        "engine.generates(prompt)",
        "from sidecar.integrations.trl import use_sidecar\nuse_sidecar()",
    ],
)
def test_a_wrong_call_does_not_fit(code):
    with pytest.raises((TypeError, AttributeError)):
        check_calls(code)


@pytest.mark.xdist_group("docs")
def test_an_example_cannot_name_what_has_no_stand_in(run, files):
    with pytest.raises(AssertionError, match="STAND_INS"):
        run(Block(files[0] / "new.md", 1, "name = 'someone/model'"))
    with pytest.raises(NameError):
        run(Block(files[0] / "new.md", 1, "undefined"))


@pytest.mark.parametrize("words", commands(), ids=lambda words: " ".join(words)[:50])
def test_a_command_parses(words):
    make_parser().parse_args(words)
