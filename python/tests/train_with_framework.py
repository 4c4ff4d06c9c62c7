"""Trains on batches of 80 MiB with the framework that is named: with `install`, then without."""

import sys

import torch

import tensorlend.torch as tlt

BATCH, STEPS, FEATURES = 20, 4, 1 << 20


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return BATCH * STEPS

    def __getitem__(self, index):
        return {"x": torch.ones(1).expand(FEATURES), "labels": torch.ones(1)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        return {"loss": (x.mean(1, keepdim=True) * self.weight - labels).square().mean()}


def train_with_transformers(model, directory):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        directory,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=0.1,
        dataloader_num_workers=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=Samples()).train().global_step


def train_with_lightning(model, directory):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def train_dataloader(self):
            return torch.utils.data.DataLoader(Samples(), BATCH, num_workers=2)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, default_root_dir=directory
    )
    trainer.fit(Module())
    return trainer.global_step


def train(label):
    model = Model()
    steps = globals()[f"train_with_{sys.argv[1]}"](model, sys.argv[2])
    assert steps == STEPS and 0.1 < model.weight.item() < 1
    print(f"trained {label}", flush=True)


if __name__ == "__main__":
    with tlt.install():
        train("with install")
    train("without")
