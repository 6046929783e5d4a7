"""A real fine-tune: pretrained distilgpt2 on Debian's fortunes, under AdamW with clipping.

A namespace host reaches no model hub, so run this file once, which downloads the model.
"""

import functools
import itertools
import sys
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import corpus

MODEL = "distilbert/distilgpt2"
BATCH, TOKENS, BATCHES = 4, 128, 64
LEARNING_RATE = 1e-4


@functools.cache
def tokens() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    return torch.tensor(tokenizer(corpus.read_text([]), verbose=False).input_ids)


class Distilgpt2(nn.Module):
    max_grad_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        # With dropout, contenders that take turns would not see the same masks.
        options = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, **options, use_cache=False, local_files_only=True
        ).train()

    def forward(self, passages: Tensor) -> Tensor:
        loss: Tensor = self.network(passages, labels=passages).loss
        return loss

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), LEARNING_RATE, fused=True)


class FineTune(Distilgpt2):
    """Each call takes the next batch, and notes its loss."""

    def __init__(self) -> None:
        super().__init__()
        text = tokens()
        starts = torch.randint(len(text) - TOKENS, (BATCHES, BATCH, 1))
        self._batches = itertools.cycle(text[starts + torch.arange(TOKENS)])
        self.losses: list[float] = []

    def forward(self) -> Tensor:  # type: ignore[override]
        loss = super().forward(next(self._batches))
        self.losses.append(loss.item())
        return loss


if __name__ == "__main__":
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
