"""The FlashAttention kernels that TRL's asynchronous trainers need a GPU for, in plain torch."""

from itertools import pairwise
from types import SimpleNamespace

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

PACKED = "flash_on_cpu"


def _varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for rows, columns in spans:
        q, k, v = (
            each[slice(*span)].transpose(0, 1)
            for each, span in ((query, rows), (key, columns), (value, columns))
        )
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attend = torch.nn.functional.scaled_dot_product_attention
        parts.append(attend(q, k, v, seen, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(parts)


def _packed(module, query, key, value, _, position_ids, **options):
    sequence = (position_ids[0] == 0).cumsum(0)
    seen = (sequence[:, None] == sequence).tril()[None, None]
    return sdpa_attention_forward(module, query, key, value, seen, **options)


def install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "none")  # for their MFU
    kernel = SimpleNamespace(flash_attn_varlen_func=_varlen)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer._flash_attn", lambda *_: kernel)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, PACKED, _packed)
    choose = transformers.PreTrainedModel.set_attn_implementation

    def without_the_hub(model, name, **options):
        if "flash" not in name:
            return choose(model, name, **options)
        model.config._attn_implementation_internal = PACKED

    monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", without_the_hub)
