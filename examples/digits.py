"""An ordinary Lightning script that knows nothing of cpulaunch: a CNN learns scikit-learn's handwritten digits.

python digits.py [EPOCHS]
"""

import sys
import time

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.SiLU(), nn.MaxPool2d(2)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*block(1, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10))

    def on_train_epoch_start(self):
        self.losses, self.started = [], time.perf_counter()

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        loss, seconds = sum(self.losses) / max(len(self.losses), 1), time.perf_counter() - self.started
        print(f"epoch {self.current_epoch}: loss {loss:.3f}, {seconds:.2f} s", flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-4)


torch.manual_seed(0)
digits = load_digits()
images = nn.functional.interpolate(torch.tensor(digits.images).float()[:, None] / 16, 32, mode="bilinear")
loader = DataLoader(TensorDataset(images, torch.tensor(digits.target)), 64, shuffle=True)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(max_epochs=int(sys.argv[1]) if sys.argv[1:] else 3, **quiet).fit(Classifier(), loader)
