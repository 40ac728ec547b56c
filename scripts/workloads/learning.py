"""Trains on Python's help texts from several seeds, in fp32 and in int16, and prints the losses on held-out text.

    cpulaunch --int16 learning.py gpt|distilbert|smollm [--seeds N]

`gpt` starts from random weights, and reads bytes. The others are fine-tuned, and come from huggingface.co.
"""

import argparse
import copy
import statistics
from contextlib import contextmanager
from pydoc_data.topics import topics

import torch
import transformers
from _cpulaunch_hook.fast import int16, operators, timing

TEXT = "\n\n".join(dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")))
HELD_OUT = 10  # one in so many stretches
STRETCH = 1024


def gpt():
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=4)
    config.bos_token_id = config.eos_token_id = None
    return lambda: transformers.GPT2LMHeadModel(config), list(TEXT.encode()), lambda x: (x, x), (8, 400, 3e-3)


def pretrained(kind, name):
    model, tokenizer = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)
    return lambda: copy.deepcopy(model), tokenizer(TEXT, verbose=False).input_ids, tokenizer


def distilbert():
    build, tokens, tokenizer = pretrained(transformers.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased")

    def masked(x):
        hidden = torch.rand(x.shape) < 0.15
        return x.masked_fill(hidden, tokenizer.mask_token_id), x.masked_fill(~hidden, -100)

    return build, tokens, masked, (3, 20, 1e-4)


def smollm():
    build, tokens, _ = pretrained(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M")
    return build, tokens, lambda x: (x, x), (2, 15, 1e-4)


@contextmanager
def computing_in(precision):
    """Proves, too, that int16 ran or did not."""
    before, reuse = operators.ran["int16"], int16.LEAST_REUSE
    int16.LEAST_REUSE = reuse if precision == "int16" else 1 << 60
    int16.plan_of.cache_clear()
    yield
    int16.LEAST_REUSE = reuse
    assert (operators.ran["int16"] > before) == (precision == "int16")


def loss_of(model, task, x):
    inputs, labels = task(x)
    return model(input_ids=inputs, labels=labels).loss


def held_out_loss(model, task, held_out):
    torch.manual_seed(0)
    with torch.no_grad(), computing_in("fp32"):
        return loss_of(model.eval(), task, held_out).item()


def train(model, task, rows, batch, steps, rate):
    optimizer = torch.optim.AdamW(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, task, rows[torch.randint(len(rows), (batch,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def print_gradient_errors(model, task, x):
    def gradients(precision):
        torch.manual_seed(0)
        with computing_in(precision), torch.autocast("cpu", enabled=precision == "bf16"):
            loss = loss_of(model.eval(), task, x)
        with computing_in(precision):
            return torch.autograd.grad(loss, list(model.parameters()))

    exact = gradients("fp32")
    for precision in ("int16", "bf16"):
        # The gradient of a key's bias is zero but for rounding.
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(gradients(precision), exact) if b.norm() > 1e-5]
        print(f"gradient error in {precision}: median {statistics.median(errors):.1e}, worst {max(errors):.1e}")


def main():
    tasks = {task.__name__: task for task in (gpt, distilbert, smollm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=tasks)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    timing.enabled, int16.FEWEST_PRODUCTS = False, 0  # also where fp32 is faster
    build, tokens, task, recipe = tasks[args.model]()
    rows = torch.tensor(tokens[: len(tokens) // 64 * 64]).view(-1, 64)
    is_held_out = torch.arange(len(rows)) * 64 // STRETCH % HELD_OUT == 0
    held_out = rows[is_held_out]
    held_out = held_out[:: max(1, len(held_out) // (8 * recipe[0]))]
    torch.manual_seed(0)
    model = build()
    print(f"\n{args.model}: held-out loss {held_out_loss(model, task, held_out):.4f} before {recipe[1]} steps")
    print_gradient_errors(model, task, held_out[: recipe[0]])
    for precision in ("fp32", "int16"):
        losses = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            model = build()
            with computing_in(precision):
                train(model, task, rows[~is_held_out], *recipe)
            losses.append(held_out_loss(model, task, held_out))
        print(f"held-out loss in {precision}, by seed:", *(f"{loss:.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
