"""Each causal architecture of transformers' is right or is refused by name. None crashes."""

import re

import pytest
import transformers

from tests.models.architectures import (
    ARCHITECTURES,
    PAGE,
    RIGHT,
    UNCACHED,
    UNPAGED,
    WRAPPERS,
    verdict,
)

TEXT = PAGE.read_text()
ROWS = re.findall(r"\| (.*) \| (.*) \|", TEXT.split("## Served")[1].split("## Refused")[0])
SERVED = {name: layers for layers, names in ROWS for name in re.findall(r"`(\S+)`", names)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ARCHITECTURES + WRAPPERS)
def test_an_architecture_is_right_or_refused(model_type, tmp_path):
    kind, detail = verdict(model_type, tmp_path)
    assert kind == RIGHT or model_type not in SERVED, detail
    if detail in (UNPAGED, UNCACHED) and f"transformers {transformers.__version__}," in TEXT:
        assert detail == SERVED.get(model_type), "the last resort would hide a fault in our pages"
