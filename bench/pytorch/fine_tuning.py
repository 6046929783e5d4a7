"""A real fine-tune: pretrained distilgpt2 on Debian's fortunes, under AdamW with clipping."""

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


class FineTune(nn.Module):
    """Each call takes the next batch, and notes its loss."""

    max_grad_norm = 1.0

    def __init__(self) -> None:
        super().__init__()
        # With dropout, contenders that take turns would not see the same masks.
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
        ).train()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        text = torch.tensor(tokenizer(corpus.read_text([])[:400_000], verbose=False).input_ids)
        starts = torch.randint(len(text) - TOKENS, (BATCHES, BATCH, 1))
        self._batches = itertools.cycle(text[starts + torch.arange(TOKENS)])
        self.losses: list[float] = []

    def forward(self) -> Tensor:
        batch = next(self._batches)
        loss: Tensor = self.network(batch, labels=batch).loss
        self.losses.append(loss.item())
        return loss

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), LEARNING_RATE, fused=True)
