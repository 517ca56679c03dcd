"""NeuMF as a careful PyTorch user would write it: the peer of `benchmark.py`.

All data is in device tensors, each side has one table, and an epoch's shuffle and negatives are drawn in
a few large operations. The first MLP layer is split into a user half and an item half, as in ncf_jax, so
that both do the same arithmetic. As a program it runs the timing that its JSON argument describes,
and needs no ncf_jax.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

NEGATIVES = 4
SECONDS_TO_TIME = 3.0


class Scorer(nn.Module):
    def __init__(self, factors: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.factors = factors
        self.user_half = nn.Linear(layers[0] // 2, layers[1])
        self.item_half = nn.Linear(layers[0] // 2, layers[1], bias=False)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(layers[1:]))
        self.gmf_output = nn.Parameter(torch.empty(factors).uniform_(-0.4, 0.4))
        self.mlp_output = nn.Linear(layers[-1], 1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Rows `[n, width]` with their own items `[n, m, width]`, or with the same items `[m, width]`."""
        user_gmf, user_mlp = users.tensor_split([self.factors], dim=-1)
        item_gmf, item_mlp = items.tensor_split([self.factors], dim=-1)
        hidden = (self.user_half(user_mlp)[:, None] + self.item_half(item_mlp)).relu_()
        for layer in self.hidden:
            hidden = layer(hidden).relu_()
        weighted = user_gmf * self.gmf_output
        gmf = weighted @ item_gmf.T if items.ndim == 2 else (weighted[:, None] * item_gmf).sum(-1)
        return gmf + self.mlp_output(hidden).squeeze(-1)


class Peer:
    def __init__(
        self,
        users: np.ndarray,
        items: np.ndarray,
        shape: tuple[int, int],
        factors: int,
        layers: Sequence[int],
        variant: str = "fused Adam",
        device: str = "cpu",
    ) -> None:
        self.device, self.num_items, self.bfloat16 = device, shape[1], "bfloat16" in variant
        self.users, self.items = (
            torch.as_tensor(each, dtype=torch.int64, device=device) for each in (users, items)
        )
        self.keys = (self.users * self.num_items + self.items).sort().values
        self.is_seen = None
        if shape[0] * shape[1] <= 2**28:
            self.is_seen = torch.zeros(shape[0] * shape[1], dtype=torch.bool, device=device)
            self.is_seen[self.keys] = True

        sparse = "SparseAdam" in variant
        width = factors + layers[0] // 2
        self.tables = nn.ModuleList(nn.Embedding(rows, width, sparse=sparse, device=device) for rows in shape)
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.01)
        self.scorer = Scorer(factors, layers).to(device)
        dense = [*self.scorer.parameters(), *([] if sparse else self.tables.parameters())]
        self.optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(dense, lr=1e-3, fused=True)]
        if sparse:
            self.optimizers.append(torch.optim.SparseAdam(self.tables.parameters(), lr=1e-3))
        self.loss: Callable[..., Tensor] = self._loss
        self.score: Callable[..., Tensor] = self.scorer
        if "compiled" in variant:
            self.loss, self.score = (torch.compile(each, dynamic=False) for each in (self.loss, self.score))

    def _loss(self, users: Tensor, items: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16) if self.bfloat16 else nullcontext():
            return functional.binary_cross_entropy_with_logits(self.scorer(users, items), labels)

    def _seen(self, keys: Tensor) -> Tensor:
        if self.is_seen is not None:
            return self.is_seen[keys]
        return self.keys[torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)] == keys

    def _negatives(self, users: Tensor) -> Tensor:
        base = users.repeat_interleave(NEGATIVES) * self.num_items
        negatives = torch.randint_like(base, self.num_items)
        redraw = self._seen(base + negatives).nonzero().squeeze(1)
        while len(redraw):
            negatives[redraw] = torch.randint_like(redraw, self.num_items)
            redraw = redraw[self._seen(base[redraw] + negatives[redraw])]
        return negatives.view(-1, NEGATIVES)

    def train(self, batch_size: int, steps: int) -> float:
        """Shuffles, samples for and takes `steps` steps, at most an epoch's. Gives the last loss."""
        positives = batch_size // (1 + NEGATIVES)
        count = min(steps, len(self.users) // positives) * positives
        # A part of an epoch pays for its part of the shuffle alone.
        order = torch.randperm(count, device=self.device) * (len(self.users) // count)
        users = self.users[order]
        items = torch.cat([self.items[order, None], self._negatives(users)], dim=1)
        labels = torch.zeros(positives, 1 + NEGATIVES, device=self.device)
        labels[:, 0] = 1
        for batch_users, batch_items in zip(users.split(positives), items.split(positives), strict=True):
            loss = self.loss(self.tables[0](batch_users), self.tables[1](batch_items), labels)
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    @torch.inference_mode()
    def top(self, k: int, block: int) -> Tensor:
        """The `k` best unseen items of every user, `block` users at a time."""
        assert self.is_seen is not None
        users, items = self.tables.parameters()
        blocks = zip(users.split(block), self.is_seen.view(len(users), -1).split(block), strict=True)
        return torch.cat(
            [self.score(rows, items).masked_fill_(seen, -torch.inf).topk(k).indices for rows, seen in blocks]
        ).cpu()


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(
    pairs: str, factors: int, layers: list[int], batch_size: int, variant: str, device: str = "cpu"
) -> float:
    """Samples a second; or, where the variant ends in a block size, users a second that get their top 10."""
    torch.set_float32_matmul_precision("high")  # TF32 on a GPU, which is JAX's default too
    with np.load(pairs) as data:
        users, items, shape = data["users"], data["items"], tuple(data["shape"].tolist())
    if (block := variant.split()[-1]).isdecimal():
        peer = Peer(users, items, shape, factors, layers, variant, device)
        return float(shape[0] / min(seconds_of(lambda: peer.top(10, int(block))) for _ in range(3)))

    peer, positives = (
        Peer(users, items, shape, factors, layers, variant, device),
        batch_size // (1 + NEGATIVES),
    )
    step = min(seconds_of(lambda: peer.train(batch_size, 3)) for _ in range(3)) / 3
    steps = min(max(int(SECONDS_TO_TIME / step), 3), len(users) // positives)
    return steps * positives * (1 + NEGATIVES) / seconds_of(lambda: peer.train(batch_size, steps))


if __name__ == "__main__":
    print(measure(**json.loads(sys.argv[1])))
