"""Trainings that know nothing of cpulaunch, with all that makes resuming hard: shuffling, dropout, random
augmentation, accumulation, schedules, evaluation and checkpoints of their own. Each calls `tick()` for each batch."""

import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size, fold=0):
        self.rows = torch.randn(size, 4, generator=torch.Generator().manual_seed(fold))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] + 0.1 * torch.randn(4), "labels": index % 2}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def weights(model):
    return torch.cat([value.flatten().double() for value in model.state_dict().values()]).tolist()


def with_transformers(tick, fold=0, resume=None, patience=None, callbacks=(), **options):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            if self.training:
                tick()
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    arguments = {
        "output_dir": "out",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "eval_strategy": "epoch",
        "save_steps": 5,
        "save_total_limit": 2,
        "seed": 1,
    }
    arguments = transformers.TrainingArguments(use_cpu=True, report_to=[], disable_tqdm=True, **arguments | options)
    callbacks = [*callbacks, *([transformers.EarlyStoppingCallback(patience, 9.0)] if patience else [])]
    model = Model()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=Noisy(16, fold), eval_dataset=Noisy(4), callbacks=callbacks
    )
    result = trainer.train(resume_from_checkpoint=resume)
    return [*weights(model), result.global_step, trainer.state.best_model_checkpoint]


def with_lightning(tick, fold=0, resume=None, loader=(), manual=False, callbacks=(), **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), not manual

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch
            self.net[0].bias.data += 0.01

        def loss(self, batch):
            return self.scale * nn.functional.cross_entropy(self.net(batch["x"]), batch["labels"])

        def training_step(self, batch, index):
            tick()
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True)
            if manual:
                self.manual_backward(loss)
                if index % 3 == 2:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def validation_step(self, batch):
            self.log("held_out", self.net(batch["x"]).square().mean(), sync_dist=True)

        def on_train_epoch_end(self):
            self.net[0].bias.data += self.trainer.callback_metrics["loss"] / 100

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="held_out", save_last=True)
    defaults = {"max_epochs": 3, "accumulate_grad_batches": 1 if manual else 2, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver, *callbacks], **defaults | options)
    model, batches = Model(), torch.utils.data.DataLoader(Noisy(16, fold), 2, shuffle=True, **dict(loader))
    trainer.fit(model, batches, torch.utils.data.DataLoader(Noisy(4), 2), ckpt_path=resume)
    return [*weights(model), trainer.global_step, saver.best_model_path.rpartition("/")[2]]
