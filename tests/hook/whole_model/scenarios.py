"""Small training jobs, written as users write them. Each returns what the script would see or save.

    python scenarios.py OUTPUT [NAME...]

One process runs many, since importing torch costs more than they do. Each runs in a fork of it, so that
an acceleration that one of them switches off is still on for the next.
"""

import copy
import dataclasses
import io
import os
import pickle
import sys
import traceback
import warnings

import torch
import torch._dynamo  # every optimizer imports it; once here serves all forks
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Probe(nn.Module):
    """Records the type of its input."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(str(x.dtype))
        return x


class Net(nn.Module):
    """`middle` is the script's own code between the convolutions and the classifier."""

    def __init__(self, middle=None):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.Conv2d(8, 4, 3, padding=1),
        )
        self.head = nn.Linear(4 * 6 * 6, 5)
        self.middle = middle
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.features(x) + 0.01 * torch.randn(())
        x = self.middle(self, x) if self.middle else x
        return self.head(x.view(x.size(0), -1))


def train(model, optimizer=None, steps=3, batch=lambda: torch.randn(4, 3, 6, 6)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch()), torch.randint(5, (4,)))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {
        "losses": losses,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.rand(()),
        "calls": getattr(model, "calls", None),
    }


def train_watched(model, **options):
    model.features.append(Probe())
    return {"same": train(model, **options), "inside": model.features[-1].seen[-1]}


@scenario
def ordinary():
    return train_watched(Net())


@scenario
def error_of_the_script():
    model = Net()
    try:
        model(torch.randn(4, 3, 7, 7))
    except RuntimeError as error:
        message = [str(error), error.__context__]
    return {**train_watched(model), "error": message}


@scenario
def one_off_error():
    queue = [None, ValueError("corrupt sample"), RuntimeError("view size is not compatible"), None, None]

    def take(net, x):
        if error := queue.pop(0):
            raise error
        return x

    model, errors = Net(take), []
    for _ in range(4):
        try:
            model(torch.randn(4, 3, 6, 6))
        except Exception as error:
            errors.append(str(error))
    return {"same": [errors, len(queue), model.calls]}


@scenario
def unhashable_module():
    @dataclasses.dataclass
    class PowerLoss(nn.Module):
        power: float = 2.0

        def __post_init__(self):
            super().__init__()

        def forward(self, y):
            return y.pow(self.power).mean()

    return {"same": PowerLoss()(Net()(torch.randn(4, 3, 6, 6))).detach()}


@scenario
def gradients_by_hand():
    model, x = Net(), torch.randn(4, 3, 6, 6, requires_grad=True)
    gradients = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()], create_graph=True)
    torch.cat([gradient.view(-1) for gradient in gradients]).square().mean().backward()
    return {"same": [gradients, model.features[0].weight.grad]}


@scenario
def compiled_function_inside():
    return {"same": train(Net(torch.compile(lambda net, x: x.view(4, -1).sin(), backend="eager")))}


@scenario
def versions_after_a_step():
    results = []
    for kind in torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad:
        model = Net()
        optimizer = kind(model.parameters(), 0.01)
        train(model, optimizer)
        written = [*model.parameters(), *(tensor for state in optimizer.state.values() for tensor in state.values())]
        loss = model.features(torch.randn(4, 3, 6, 6)).sum()
        before = [tensor._version for tensor in written]
        optimizer.step()
        results.append([tensor._version > old for tensor, old in zip(written, before) if tensor.dim()])
        try:
            loss.backward()
        except RuntimeError as error:
            results.append("modified by an inplace operation" in str(error))
    return {"same": results}


@scenario
def numpy_in_the_model():
    return train_watched(Net(lambda net, x: x + float(x.detach().numpy().mean())))


@scenario
def needs_fp32():
    def fill(net, x):
        out = torch.zeros(x.shape)
        out[torch.arange(4)] = x
        return out

    class Writing(Net):
        def forward(self, x):
            self.head.bias.data.add_(1)
            return super().forward(x.mul_(2))

    return train_watched(Writing(fill))


@scenario
def buffer_from_an_activation():
    def remember(net, x):
        net.last = x.detach()
        return x

    model = Net(remember)
    model.register_buffer("last", torch.zeros(4, 4, 6, 6))
    return train_watched(model)


@scenario
def activation_checkpointing():
    class Saving(Net):
        def block(self, x):
            return self.mix(self.features(x).permute(0, 2, 3, 1))

        def forward(self, x):
            return self.head(checkpoint(self.block, x, use_reentrant=False).flatten(1))

    model = Saving()
    model.mix = nn.Linear(4, 4)
    return train_watched(model)


@scenario
def lazy_layers():
    model = nn.Sequential(nn.LazyConv2d(4, 3, bias=False), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5))
    model(torch.randn(4, 3, 6, 6))
    return {"same": train(model)}


@scenario
def checkpoints():
    from safetensors.torch import load, save

    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    whole = io.BytesIO()
    torch.save({"model": model, "optimizer": optimizer}, whole)
    resumed = copy.deepcopy(model)
    again = torch.optim.AdamW(resumed.parameters())
    again.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return {
        "same": {
            "safetensors": dict(sorted(load(save(model.state_dict())).items())),
            "vector": nn.utils.parameters_to_vector(model.parameters()).detach(),
            "attributes": [sorted(vars(part)) for part in (*model.modules(), optimizer)],
            "defaults": optimizer.defaults,
            "resumed": train(resumed, again),
        },
        "pickle": whole.getvalue(),
    }


@scenario
def exports():
    model, x = nn.Sequential(Net().features, nn.Flatten()).eval(), torch.randn(4, 3, 6, 6)
    model(x)
    graphs = [
        torch.jit.trace(model, x, check_trace=False).inlined_graph,
        torch.jit.script(model).inlined_graph,
    ]
    kinds = [[node.kind() for node in graph.nodes()] for graph in graphs]
    return {"same": [kinds, torch.fx.symbolic_trace(model).code, torch.vmap(model)(x[None]).detach()]}


@scenario
def compiled_by_the_script():
    graphs = []
    model = nn.Sequential(Net().features, nn.Flatten(), nn.Linear(144, 5))
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    return {"same": [train(compiled), len(graphs)]}


def count_compilations():
    """Inductor takes half a minute, so unless REAL_COMPILER is set the graphs run as they were traced."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if os.environ.get("REAL_COMPILER") else "aot_eager")(
            graph, inputs
        )

    torch.compile = lambda function: real(function, backend=backend)
    return graphs


@scenario
def compilable():
    graphs = count_compilations()
    model = nn.Sequential(Net().features, nn.Flatten(), nn.Linear(144, 5))
    result = train(model, steps=4)
    loss = model(torch.randn(4, 3, 6, 6)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return {"same": [result, model[2].weight.grad], "graphs": len(graphs), "pickle": pickle.dumps(model)}


@scenario
def second_order():
    graphs = count_compilations()
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    for _ in range(3):
        inner = torch.autograd.grad(model(torch.randn(8, 4)).square().sum(), model[0].weight, create_graph=True)
        inner[0].square().sum().backward()
    return {"same": model[0].weight.grad, "graphs": len(graphs)}


@scenario
def optimizers():
    def run(kind, **options):
        model = Net()
        return train(model, kind(model.parameters(), **options))

    sgd = run(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1)
    return {"same": [sgd, run(torch.optim.Adagrad, lr_decay=0.1, eps=1e-4)]}


@scenario
def large_enough_for_the_kernels():
    image = nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.GELU(), nn.Conv2d(32, 32, 3, padding=1)
    encoder = nn.TransformerEncoderLayer(256, 4, 512, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(
        *image, nn.AvgPool2d(2), nn.Flatten(2), encoder, nn.Softmax(2), nn.Flatten(), nn.Linear(8192, 5)
    )
    result = train(model, steps=2, batch=lambda: torch.randn(4, 16, 32, 32))
    native = sys.modules.get("_cpulaunch_hook.fast.native")
    return {"same": result, "native_calls": sum(getattr(native, "calls", {}).values())}


@scenario
def sparse_gradients():
    def run(kind):
        model = nn.Sequential(nn.EmbeddingBag(20, 8, sparse=True), nn.Linear(8, 5))
        return train(model, kind(model.parameters(), 0.1), batch=lambda: torch.randint(20, (4, 3)))

    return {"same": [run(torch.optim.SGD), run(torch.optim.Adagrad)]}


@scenario
def scheduler_and_step_hooks():
    model, steps = Net(), []
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.*|.*optimizer.step.*")
        for _ in range(2):
            result = train(model, optimizer, steps=2)
            scheduler.step()
    return {"same": [result, steps], "step_of_ipex": hasattr(optimizer, "_original_step")}


def run_in_fork(name, folder):
    if os.fork() == 0:
        with open(os.path.join(folder, name + ".said"), "w") as said:
            os.dup2(said.fileno(), 2)
        torch.manual_seed(0)
        try:
            result = SCENARIOS[name]()
        except BaseException:
            result = {"crash": traceback.format_exc()}
        with open(os.path.join(folder, name), "wb") as file:
            pickle.dump(portable(result), file)
        os._exit(0)
    os.wait()


def portable(value):
    """Without torch's types, so that the tests compare results without importing it."""
    if isinstance(value, torch.Tensor):
        numbers = torch.view_as_real(value) if value.is_complex() else value
        layout = (str(value.dtype), tuple(value.shape), value.is_contiguous())
        return {"layout": layout, "numbers": numbers.detach().double().numpy()}
    if isinstance(value, dict):
        return {key: portable(item) for key, item in value.items()}
    return [portable(item) for item in value] if isinstance(value, (list, tuple)) else value


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for chosen in sys.argv[2:] or SCENARIOS:
        run_in_fork(chosen, sys.argv[1])
