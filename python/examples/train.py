"""Train a small classifier on batches that the loader's workers lend.

python train.py
"""

import torch
from torch import nn
from torch.utils.data import Dataset

from tensorlend.torch import DataLoader  # The only line that differs from plain PyTorch.

CLASSES = 3


class Tints(Dataset):
    """Noisy images, each with one channel a little brighter. The label is that channel."""

    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = torch.randn(CLASSES, 64, 64), index % CLASSES
        image[label] += 0.5
        return image, label


def main() -> None:
    torch.manual_seed(0)
    loader = DataLoader(Tints(), batch_size=64, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * CLASSES, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(3):
        right = 0
        for images, labels in loader:
            scores = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            right += (scores.argmax(1) == labels).sum().item()
        print(f"epoch {epoch}: accuracy {right / len(loader.dataset):.2f}")


if __name__ == "__main__":
    main()
