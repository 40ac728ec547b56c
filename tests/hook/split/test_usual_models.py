"""Each of these must be split, and give plain torch's numbers and dropout masks."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .support import Net, score, train, training


def convnet():
    block = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout2d(0.3)]
    head = [nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 5), nn.BatchNorm1d(5, affine=False)]
    return nn.Sequential(*block, *head, nn.Dropout(0.5))


def variational(net, x):
    mean, spread = net.layer(x).chunk(2, dim=1)
    z = mean + spread.exp() * torch.randn_like(spread) + torch.rand(x.size(0), 1) + torch.randn(3)
    return z, (mean.square() - spread).sum() / len(x)


def with_class_token(net, x):
    tokens = torch.cat([net.token.expand(x.shape[0], -1, -1), x], dim=1)
    kept = tokens.new_empty(len(x), 1, 1).bernoulli_(0.7)
    return (net.layer(tokens) * kept)[:, 0]


def own_attention(net, x):
    batch, length, _ = x.shape
    heads = net.layer(x).view(batch, length, 2, 3).transpose(1, 2)
    weights = (heads @ heads.mT).masked_fill(torch.ones(length, length).tril() == 0, -torch.inf).softmax(-1)
    return torch.einsum("bhts,bhsd->bthd", F.dropout(weights, 0.2), heads).reshape(batch, length, -1)


def cell_loop(net, x):
    state, outputs = x.new_zeros(x.size(0), 6), torch.zeros(x.size(0), x.size(1), 6)
    for time in range(x.size(1)):
        outputs[:, time] = state = net.cell(x[:, time], state)
    return outputs


def last_of_each(net, x):
    return net.layer(x)[torch.arange(len(x)), x[..., 0].argmax(1)]


MODELS = {
    "convnet": (convnet, (7, 3, 4, 4)),
    "convnet with one sample a shard": (convnet, (2, 3, 4, 4)),
    "batch-first GRU": (lambda: nn.GRU(6, 4, 2, batch_first=True, dropout=0.3, bidirectional=True), (5, 5, 6)),
    "sequence-first LSTM": (lambda: nn.LSTM(6, 5, 2, dropout=0.3), (5, 5, 6)),
    "sequence-first transformer": (lambda: nn.Transformer(6, 2, 1, 1, 6), (6, 6, 6), (6, 6, 6)),
    "attention weights": (lambda: nn.MultiheadAttention(6, 2, 0.2, batch_first=True), *[(4, 4, 6)] * 3),
    "rows of sequence and batch": (
        lambda: Net(lambda net, x: net.layer(net.rnn(x)[0].view(-1, 6)).log_softmax(1), rnn=nn.RNN(6, 6)),
        (4, 5, 6),
    ),
    "variational": (lambda: Net(variational), (7, 6)),
    "class token": (lambda: Net(with_class_token, token=nn.Parameter(torch.randn(1, 1, 6))), (4, 3, 6)),
    "own attention with a mask as long as the batch": (lambda: Net(own_attention), (6, 6, 6)),
    "loop over a cell": (lambda: Net(cell_loop, cell=nn.GRUCell(6, 6)), (4, 4, 6)),
    "last of each": (lambda: Net(last_of_each), (4, 4, 6)),
    "centred on the batch's mean": (lambda: Net(lambda net, x: net.layer(x) - net.layer(x).mean(0)), (7, 6)),
    "one norm twice": (
        lambda: Net(lambda net, a, b: net.norm(net.layer(a)) * net.norm(b), norm=nn.BatchNorm1d(6)),
        *[(5, 6)] * 2,
    ),
    "arguments that never meet": (lambda: Net(lambda net, a, b: (net.layer(a), net.layer(b))), *[(5, 6)] * 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(split, name):
    split.splits(training(*MODELS[name]), at_least=3)
    assert not split.lines


LOSSES = {
    "tokens": lambda out, y: F.cross_entropy(out, y),
    "summed": lambda out, y: F.cross_entropy(out, y, reduction="sum"),
    "weighted and smoothed": lambda out, y: F.cross_entropy(out, y, torch.arange(1.0, 7), label_smoothing=0.1),
    "soft targets": lambda out, y: F.cross_entropy(out, F.one_hot(y.clamp(min=0), 6).double()),
    "likelihood": lambda out, y: nn.NLLLoss()(out.log_softmax(1), y),
    "masked mean": lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y > 1)).sum() / ((y > 1).sum() + 1),
    "root of a mean": lambda out, y: F.mse_loss(out[:, 0], y / 100).sqrt(),
    "mean for each sample": lambda out, y: F.kl_div(out.log_softmax(1), out.softmax(1).flip(1), reduction="batchmean"),
    "by the count of elements": lambda out, y: out.square().sum() / out.numel(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_inside_the_model(split, name):
    def run():
        model = Net(lambda net, x, y, loss=LOSSES[name]: loss(net.layer(x), y))

        def loss_of(step):
            y = torch.randint(6, (7,))
            y[: step + 1] = -100  # in the end, all of the first shard
            return model(torch.randn(7, 6), y)

        return train(model, loss_of)

    split.splits(run, at_least=3)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extras: dict


Result = collections.namedtuple("Result", "values kind")


def test_nested_arguments_and_results_keep_their_classes(split):
    def run():
        model = Net(lambda net, batch: {"out": Result(Batch(net.layer(batch.x) * batch.extras["scale"], {}), "a")})

        def loss_of(step):
            result = model(batch=Batch(torch.randn(5, 6), {"scale": torch.randn(6), "names": [f"{step}.png"] * 5}))[
                "out"
            ]
            assert (type(result), type(result.values), result.kind) == (Result, Batch, "a")
            return score(result.values.x)

        return train(model, loss_of)

    split.splits(run)


def test_tied_frozen_and_unused_weights(split):
    def run():
        model = Net(
            lambda net, x: (net.head(net.layer(net.table(x))), net.spare(net.table(x))),
            table=nn.Embedding(9, 6, padding_idx=0),
            head=nn.Linear(6, 9),
            spare=nn.Linear(6, 1),
        )
        model.head.weight = model.table.weight

        def loss_of(step):
            model.layer.requires_grad_(step % 2 == 0)
            return score(model(torch.randint(9, (4, 4)))[0])

        return train(model, loss_of, 6), model.spare.weight.grad is None

    split.splits(run, at_least=4)


def test_accumulation_evaluation_and_batches_of_any_size(split):
    def run():
        model, found = convnet(), []
        for size in (5, 5, 3, 5, 3):
            score(model.train()(torch.randn(size, 3, 4, 4))).backward()
            for context in torch.no_grad, torch.inference_mode:
                with context():
                    found += [model.eval()(torch.randn(count, 3, 4, 4)) for count in (size, 1)]
        return found, [weight.grad for weight in model.parameters()], model.state_dict()

    split.splits(run, at_least=9)
    assert set(split.lines) == {"--split: Sequential runs whole, because its batch has one sample"}


def test_sparse_gradients(split):
    def run():
        model = nn.Embedding(9, 3, sparse=True)
        for _ in range(3):
            score(model(torch.randint(9, (5, 2)))).backward()
        return model.weight.grad.is_sparse, model.weight.grad.to_dense()

    split.splits(run)


def test_autocast(split):
    def run():
        model = convnet().float()
        with torch.autocast("cpu", torch.bfloat16):
            outputs = [model(torch.randn(12, 3, 4, 4).float()) for _ in range(3)]
        outputs[-1].sum().backward()
        return outputs

    torch.manual_seed(0)
    expected = run()
    torch.testing.assert_close(split.run(run), expected, atol=0.15, rtol=0.05)
    assert split.count == 2


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}
TRANSFORMERS = {
    "BertForMaskedLM": SMALL,
    "BertForSequenceClassification": SMALL,
    "GPT2LMHeadModel": {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 20},
    "LlamaForCausalLM": {**SMALL, "use_cache": False},
    "LlamaForSequenceClassification": {**SMALL, "pad_token_id": 0},
    "T5ForConditionalGeneration": {**SMALL, "d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_model_with_its_own_loss(split, name, padded):
    import transformers

    def run():
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**TRANSFORMERS[name])).train()

        def loss_of(step):
            x = torch.randint(1, 20, (7, 7))
            mask = torch.arange(7) < torch.tensor([*[[7]] * 5, [2], [1 + step]])  # the first shard has no padding
            labels = x[:, 0] % 2 if "Classification" in name else x.masked_fill(~mask, -100)
            return model(input_ids=x, labels=labels, **({"attention_mask": mask.long()} if padded else {})).loss

        return train(model, loss_of)

    torch.manual_seed(0)
    expected = run()
    torch.testing.assert_close(split.run(run), expected, rtol=1e-4, atol=1e-6)  # their losses are in float32
    assert split.count >= 2  # a classifier's first call notes its kind of problem
    assert not split.lines


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("twice", [False, True])
def test_large_embedding_gets_a_dense_gradient(split, tied, twice):
    def forward(net, x):
        h = net.layer(net.table(x)).tanh()
        return h @ net.table.weight.T if tied else h

    def run():
        model = Net(forward, table=nn.Embedding(50, 6, padding_idx=1))

        def loss_of(step):
            loss = score(model(torch.randint(4, (5, 2))))
            return loss + score(torch.autograd.grad(loss, model.table.weight, create_graph=True)) if twice else loss

        return train(model, loss_of), model.table.weight.grad

    split.splits(run, at_least=3)


def test_results_keep_their_strides(split):
    def run():
        model = nn.LSTM(6, 4, batch_first=True)
        return [model(torch.randn(5, 3, 6))[0].transpose(0, 1).view(-1, 4) for _ in range(3)]

    split.splits(run)


def test_default_device_and_a_loop_variable_named_like_an_attribute(split):
    def run():
        model = Net(lambda net, x: net.layer(x) * net.scale, scale=2)

        def loss_of(step):
            global scale
            scale = step
            with torch.device("cpu"):
                return score(model(torch.randn(5, 6)))

        return train(model, loss_of)

    split.splits(run, at_least=3)


def test_dropout_follows_the_whole_calls_layout(split):
    """In a shard of one sample, reshape gives a view where the whole batch gets a copy."""

    def forward(net, x):
        return F.dropout(net.layer(x).transpose(1, 2).reshape(-1, 4)), F.dropout(net.layer(x).permute(2, 0, 1))

    split.splits(training(lambda: Net(forward), (3, 4, 6)), at_least=3)
