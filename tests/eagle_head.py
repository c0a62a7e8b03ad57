"""An EAGLE head in the published layout, on transformers' own layer, and its training."""

import copy

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama


class Head(nn.Module):
    def __init__(self, target, has_bias=True):
        super().__init__()
        self.config = config = llama.LlamaConfig(
            vocab_size=target.config.vocab_size, hidden_size=target.config.hidden_size,
            intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
            num_key_value_heads=1, head_dim=32, attn_implementation="sdpa",
        )  # fmt: skip
        torch.manual_seed(0)
        self.embed_tokens = copy.deepcopy(target.get_input_embeddings()).requires_grad_(False)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=has_bias)
        self.layers = nn.ModuleList([llama.LlamaDecoderLayer(config, 0)])
        self.layers[0].input_layernorm = nn.Identity()
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)

    def forward(self, states, next_tokens):
        x = self.fc(torch.cat([self.embed_tokens(next_tokens), states], dim=2))
        angles = self.rotary_emb(x, torch.arange(x.shape[1])[None])
        return self.layers[0](x, position_embeddings=angles)

    def save(self, folder):
        self.config.save_pretrained(folder)
        torch.save(self.state_dict(), folder / "pytorch_model.bin")
        return folder

    def fit(self, target, sequences, steps):
        with torch.no_grad():
            states = target.model(sequences, use_cache=False).last_hidden_state
            wanted = target.lm_head(states[:, 1:]).softmax(2).flatten(0, 1)
        optimizer, head = torch.optim.Adam(self.parameters(), 5e-3), target.lm_head.weight.detach()
        for _ in range(steps):
            guessed = self(states[:, :-1], sequences[:, 1:])
            loss = nn.functional.cross_entropy((guessed @ head.T).flatten(0, 1), wanted)
            optimizer.zero_grad()
            (loss + nn.functional.mse_loss(guessed, states[:, 1:])).backward()
            optimizer.step()
        return self

    @torch.no_grad()
    def greedy_draft(self, target, tokens, size, among=None):
        """With each token run from the start."""
        states = target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        draft = []
        for _ in range(size):
            after = self(states, torch.tensor([[*tokens[1:], *draft]]))[:, -1:]
            logits = target.lm_head(after[0, 0]).tolist()
            draft.append(max(among or range(len(logits)), key=logits.__getitem__))
            states = torch.cat([states, after], 1)
        return draft
