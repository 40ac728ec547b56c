"""Fine-tunes a published model on random data, and ends with the same RESULT line as train.py.

    python pretrained.py distilbert|timm [--seconds S]

Needs `transformers` or `timm`, and downloads the weights from huggingface.co.
"""

import argparse
import resource
import time

import torch

WARMUP_STEPS = 3


def distilbert():
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    tokens, labels = torch.randint(1000, 20000, (8, 64)), torch.randint(2, (8,))
    return model, len(labels), lambda: model(input_ids=tokens, labels=labels).loss


def timm():
    from timm import create_model

    model = create_model("resnet50.a1_in1k", pretrained=True, num_classes=10)
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(10, (8,))
    return model, len(labels), lambda: torch.nn.functional.cross_entropy(model(images), labels)


def main():
    models = {"distilbert": distilbert, "timm": timm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, batch_size, compute_loss = models[args.model]()
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    steps, started = -WARMUP_STEPS, time.perf_counter()
    while steps <= 0 or time.perf_counter() - started < args.seconds:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        steps += 1
        if steps == 0:
            started = time.perf_counter()
    rate = steps * batch_size / (time.perf_counter() - started)
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"RESULT samples_per_s={rate:.2f} peak_rss_mb={rss} loss={loss.item():.6f}")


if __name__ == "__main__":
    main()
