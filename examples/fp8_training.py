"""Trains a small language model of experts twice, in bfloat16 and with its experts' GEMMs in FP8."""

import torch
from torch import Tensor, nn

import verglas.torch as vt

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS = 32, 128, 128, 4


class Experts(nn.Module):
    def __init__(self, compute_format: str | None) -> None:
        super().__init__()
        self.compute_format = compute_format
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) * HIDDEN**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) * INTERMEDIATE**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x, (HIDDEN,))
        weights, indices = self.router(normed).softmax(1).topk(2)
        return x + vt.moe(normed, indices, weights, self.gate_up, self.down, compute_format=self.compute_format)


def train(compute_format: str | None, device: str = "cpu", steps: int = 200) -> list[float]:
    """The loss of each step. The next token follows from the last two together, so only the experts can learn it."""
    torch.manual_seed(0)
    language = (3 * torch.randn(VOCABULARY, VOCABULARY, VOCABULARY)).softmax(-1)
    embedding = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN // 2), nn.Flatten())
    model = nn.Sequential(embedding, Experts(compute_format), Experts(compute_format), nn.Linear(HIDDEN, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        context = torch.randint(VOCABULARY, (256, 2))
        following = language[context[:, 0], context[:, 1]].multinomial(1).flatten()
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(context.to(device)), following.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for name in (None, "fp8_block"):
        losses = train(name, "cuda" if torch.cuda.is_available() else "cpu")
        print(f"{name or 'bfloat16'}: from {losses[0]:.4f} to {sum(losses[-20:]) / 20:.4f}")
