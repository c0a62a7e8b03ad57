"""Each causal architecture of transformers' is right or is refused by name. None crashes."""

import re

import pytest

from tests.models.architectures import ARCHITECTURES, PAGE, RIGHT, WRAPPERS, verdict

SERVED = re.findall(r"`(\S+)`", PAGE.read_text().split("## Served")[1].split("## Refused")[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ARCHITECTURES + WRAPPERS)
def test_an_architecture_is_right_or_refused(model_type, tmp_path):
    kind, detail = verdict(model_type, tmp_path)
    assert kind == RIGHT or model_type not in SERVED, detail
