"""Drafts what followed the same tokens before, under the same prompt."""

import numpy as np
import torch

from sidecar.kernels.chains import LONGEST_SUFFIX, Chains, Ngrams, Spans
from sidecar.memory.region import Region
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.transfer import to_device
from sidecar.scheduler.batch import Batch
from sidecar.speculative.drafter import Drafter
from sidecar.speculative.ngram_corpus import NgramCorpus


class NgramDrafter(Drafter):
    """Keeps a table of `corpus` on the device, where drafting steps add their own tokens to it."""

    cost = 0.002

    def __init__(
        self, resolved: ResolvedConfig, chains: Chains, corpus: NgramCorpus, region: Region
    ) -> None:
        self._chains, self._corpus, self._ops = chains, corpus, resolved.ops()
        self._device, self._vocab_size = resolved.device, resolved.spec.vocab_size
        self._ngrams = Ngrams(
            table=region.empty(resolved.ngram_cells, dtype=torch.int32),
            salts=region.empty(len(chains.roots), dtype=torch.int64),
            indexed=region.empty(len(chains.roots), dtype=torch.int32),
        )

    def reset(self) -> None:
        for each in self._ngrams:
            each.zero_()
        self._corpus.rewind()

    def warm_up(self, spans: Spans) -> None:
        self._index(np.zeros(1, np.int32), np.zeros(1, np.int64))
        self._ops.draft_ngrams(self._chains, spans, self._ngrams, self._vocab_size)

    def catch_up(self, batch: Batch) -> None:
        salts, texts = zip(*self._corpus.read(batch.samplers), strict=True)
        lengths = np.array([len(each) for each in texts])
        of_tokens = np.array(salts).repeat(lengths)
        of_tokens[(lengths.cumsum() - lengths)[:, None] + np.arange(LONGEST_SUFFIX)] = 0
        self._index(np.frombuffer(bytearray().join(texts), np.int32), of_tokens)

        own_salts = [self._corpus.salts[each] for each in batch.samplers]
        req_slots, own = to_device(np.array([batch.req_slots, own_salts]), self._device)
        self._ngrams.salts[req_slots] = own
        self._ngrams.indexed.copy_(self._chains.roots)

    def draft(self, batch: Batch, sizes: np.ndarray, slack: np.ndarray, spans: Spans) -> None:
        self._ops.draft_ngrams(self._chains, spans, self._ngrams, self._vocab_size)

    def _index(self, text: np.ndarray, salts: np.ndarray) -> None:
        arrays = (to_device(each, self._device) for each in (text, salts))
        self._ops.index_ngrams(self._ngrams.table, *arrays)
