"""One epoch of a loader whose 2 workers do real work: they decode JPEGs or tokenise text.

The libraries for that work are imported where they are used, so that the other benchmarks neither
need them nor pay for them at each fork.
"""

import os
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from reading import Reading
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, RandomSampler

WORKERS, BATCH_SIZE = 2, 32
PHOTOS, PHOTO_SIZE = 64, (500, 375)  # The commonest size in ImageNet.
MOST_TOKENS = 512
DOCS = Path(__file__).parents[2] / "docs"

Collate = Callable[[Any], Any] | None


@dataclass
class Pipeline:
    write_files: Callable[[Path], None]
    open_files: Callable[[Path], tuple[Any, Collate]]  # Gives a dataset and its `collate_fn`.
    batches: int


def _write_photos(folder: Path) -> None:
    """Writes noise whose amplitude falls with its frequency, as a photograph's does. A file then
    has a photograph's size, which decides how long it takes to decode."""
    from PIL import Image

    random, (width, height) = np.random.default_rng(0), PHOTO_SIZE
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    for number in range(PHOTOS):
        spectrum = np.fft.rfft2(random.standard_normal((3, height, width)))
        planes = np.fft.irfft2(spectrum / (frequency + 1 / width), (height, width))
        # Brightness varies more than colour does.
        planes = 128 + planes / planes.std() * np.reshape([50, 10, 10], (3, 1, 1))
        pixels = planes.clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
        path = folder / f"class {number % 8}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.frombytes("YCbCr", PHOTO_SIZE, pixels.tobytes()).save(path, quality=90)


def _open_photos(folder: Path) -> tuple[Any, Collate]:
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(steps)), None


def _write_text(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder)
    pages = [page.read_text("utf-8") for page in sorted(DOCS.rglob("*.md"))]
    (folder / "text").write_text("\n\n".join(pages), "utf-8")


class _Paragraphs(Dataset[torch.Tensor]):
    """Tokenises a paragraph when it is asked for, with GPT-2's tokenizer."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        # The workers already use every core.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.padding = self.tokenizer.token_to_id("<|endoftext|>")
        paragraphs = (folder / "text").read_text("utf-8").split("\n\n")
        self.paragraphs = [text for text in paragraphs if text.strip() and text[0] != "#"]

    def __len__(self) -> int:
        return len(self.paragraphs)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self.tokenizer.encode(self.paragraphs[index]).ids)

    def collate(self, samples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Pads to the longest sample. torch's losses ignore a label of -100."""
        labels = pad_sequence(samples, batch_first=True, padding_value=-100)
        return {
            "input_ids": labels.where(labels >= 0, self.padding),
            "attention_mask": (labels >= 0).long(),
            "labels": labels,
        }


def _open_text(folder: Path) -> tuple[Any, Collate]:
    paragraphs = _Paragraphs(folder)
    return paragraphs, paragraphs.collate


JPEG = Pipeline(_write_photos, _open_photos, batches=32)
TEXT = Pipeline(_write_text, _open_text, batches=400)


def set_up(pipeline: Pipeline, folder: Path, loaders: list[type[DataLoader[Any]]]) -> None:
    """Writes the pipeline's files, and checks that the loaders agree on every byte of an epoch."""
    pipeline.write_files(folder)
    if len({epoch(pipeline, folder, loader, stride=1).checksum for loader in loaders}) > 1:
        raise RuntimeError("the loaders gave different batches")


def epoch(
    pipeline: Pipeline, folder: Path, loader: type[DataLoader[Any]], stride: int = 4096
) -> Reading:
    """Batches per second, and this process's CPU time for each. The loop reads a byte per `stride`.

    The clocks run from each worker's first batch to the last batch, since a real epoch is so long
    that starting and stopping the workers does not count.
    """
    dataset, collate = pipeline.open_files(folder)
    # The seed decides both the order of the samples and the workers' random transforms.
    torch.manual_seed(0)
    sampler = RandomSampler(dataset, num_samples=pipeline.batches * BATCH_SIZE)
    batches = loader(dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS, collate_fn=collate)
    checksum, clocks = 0, []
    for batch in batches:
        checksum = _checksum(batch, stride, checksum)
        clocks.append((time.perf_counter(), time.process_time()))
    seconds, cpu_seconds = np.subtract(clocks[-1], clocks[WORKERS - 1]) / (len(clocks) - WORKERS)
    return Reading(1 / seconds, cpu_ms=cpu_seconds * 1e3, checksum=checksum)


def _checksum(batch: Any, stride: int, checksum: int) -> int:
    for tensor in batch.values() if isinstance(batch, dict) else batch:
        array = tensor.numpy()
        read = array.reshape(-1).view(np.uint8)[::stride].tobytes()
        checksum = zlib.crc32(read, hash((checksum, array.shape, array.dtype.num)) & 0xFFFFFFFF)
    return checksum
