"""Trains with a framework and saves as its users do: python frameworks.py FOLDER FRAMEWORK..."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(sys.argv[1])
IMAGES = torch.randn(16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 4
seen = {}


def observe(name, convolution):
    def forward(x, convolve=convolution.forward):
        out = convolve(x)
        with torch._C.DisableTorchFunctionSubclass():
            seen[name]["channels_last"] = not out.is_contiguous()
        return out

    seen[name] = {"fused": False}
    convolution.forward = forward
    kernel = torch._fused_adamw_
    torch._fused_adamw_ = lambda *args, **kwargs: seen[current].update(fused=True) or kernel(*args, **kwargs)


def saved(name, weights, optimizer):
    seen[name]["weights"] = {key: [value.is_contiguous(), value.sum().item()] for key, value in weights.items()}
    seen[name]["saved_fused"] = [group["fused"] for group in optimizer["param_groups"]]


def transformers():
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=4)
    model = ResNetForImageClassification(config)
    observe("transformers", model.resnet.embedder.embedder.convolution)
    arguments = TrainingArguments(
        FOLDER, max_steps=3, per_device_train_batch_size=4, optim="adamw_torch", use_cpu=True, report_to=[]
    )
    data = [{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, LABELS.tolist())]
    Trainer(model, arguments, train_dataset=data).train()
    if os.environ.get("RANK", "0") == "0":
        checkpoint = FOLDER / "checkpoint-3"
        saved(
            "transformers",
            load_file(checkpoint / "model.safetensors"),
            torch.load(checkpoint / "optimizer.pt"),
        )


def lightning():
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.convolution, self.head = nn.Conv2d(3, 4, 5, 4), nn.Linear(36, 4)

        def forward(self, x):
            return self.head(self.convolution(x).view(len(x), -1))

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model = Classifier()
    observe("lightning", model.convolution)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(IMAGES, LABELS), 4)
    devices = int(os.environ.get("WORLD_SIZE", 1))
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", devices=devices, max_epochs=2, default_root_dir=FOLDER, **options)
    trainer.fit(model, loader, loader)
    trainer.save_checkpoint(FOLDER / "last.ckpt")
    checkpoint = torch.load(FOLDER / "last.ckpt", weights_only=False)
    saved("lightning", checkpoint["state_dict"], checkpoint["optimizer_states"][0])


for current in sys.argv[2:]:
    torch.manual_seed(0)
    globals()[current]()
if os.environ.get("RANK", "0") == "0":
    (FOLDER / "seen.json").write_text(json.dumps(seen))
