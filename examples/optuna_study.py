"""One worker of an Optuna study. All workers share the study through a file.

pip install optuna scikit-learn
cpulaunch sweep --param worker=1,2 --metric 'best (\\S+)' examples/optuna_study.py --seed {worker}
"""

import argparse

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from sklearn.datasets import load_digits


def accuracy(trial):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    width = trial.suggest_int("width", 16, 256, log=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[:1400]), labels[:1400]).backward()
        optimizer.step()
    return (model(images[1400:]).argmax(1) == labels[1400:]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--trials", type=int, default=20, help="of all workers together")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    study = optuna.create_study(
        study_name="digits",
        direction="maximize",
        storage=JournalStorage(JournalFileBackend("study.log")),
        sampler=optuna.samplers.TPESampler(seed=args.seed),
        load_if_exists=True,
    )
    study.optimize(accuracy, callbacks=[optuna.study.MaxTrialsCallback(args.trials)])
    print("best", study.best_value, study.best_params)
