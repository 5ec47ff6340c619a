"""Fine-tune ResNet-18's last block and MiniLM beside PyTorch, from the same start, at one thread.

pip install "opulate[torch]" transformers
python benchmarks/fine_tune.py [FOLDER for the graphs, their batches and the trained networks]
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils import fuse_conv_bn_eval

import opulate

STEPS, BATCH, CLASSES = 20, 8, 5


class Classifier(torch.nn.Module):
    def __init__(self, body, width, features):
        super().__init__()
        self.body, self.head, self.features = body, torch.nn.Linear(width, CLASSES), features

    def forward(self, *inputs):
        return self.head(self.features(self.body(*inputs)))


def resnet():
    """Its norms are folded into the convolutions, as the converter's are."""
    body = transformers.AutoModel.from_pretrained("microsoft/resnet-18").eval()
    for layer in [part for part in body.modules() if hasattr(part, "normalization")]:
        layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
        layer.normalization = torch.nn.Identity()
    module = Classifier(body, 512, lambda y: y.pooler_output.flatten(1))
    return module, lambda: [torch.randn(BATCH, 3, 224, 224)], ["*stages.3.layers.1.*", "head.*"]


def minilm(tokens=32):
    body = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    module = Classifier(body, 384, lambda y: y.last_hidden_state.mean(1))
    mask = (torch.arange(tokens) < tokens - torch.arange(BATCH).flip(0)[:, None]).long()
    return module, lambda: [torch.randint(1000, 20000, (BATCH, tokens)), mask], None


def long_minilm():
    return minilm(128)


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def compare(build, optimizer, rate, folder):
    torch.manual_seed(0)
    module, draw, trainable = build()
    model = opulate.convert(module.eval(), example_inputs=draw())
    graph = opulate.for_training(
        model, optimizer=optimizer, learning_rate=rate, trainable=trainable
    )
    for name, weight in module.named_parameters() if trainable else ():
        weight.requires_grad_(any(map(Path(name).match, trainable)))
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    sgd = torch.optim.SGD(weights, rate, momentum=0.9)
    theirs = sgd if optimizer == "sgd" else torch.optim.Adam(weights, rate)

    def step(*batch):
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(*batch[:-1]), batch[-1])
        loss.backward()
        theirs.step()
        return loss.item()

    trainer = opulate.Trainer(graph, threads=1)
    batches = [[*draw(), torch.randint(CLASSES, (BATCH,))] for _ in range(2)]
    rows = [
        [*timed(trainer.step, [x.numpy() for x in batch]), *timed(step, *batch)]
        for batch in batches * (STEPS // 2)
    ]
    ours, our_time, wanted, their_time = np.transpose(rows)
    print(
        f"{build.__name__}, {optimizer}: loss {wanted[0]:.3f} to {wanted[-1]:.3f}, off by up to "
        f"{abs(ours - wanted).max():.1e}; {1e3 * np.median(our_time):.0f} ms a step, "
        f"PyTorch {1e3 * np.median(their_time):.0f} ms"
    )
    if folder:
        graph.save(Path(folder, f"{build.__name__}_{optimizer}.ms"))
        trainer.inference_model().save(Path(folder, f"{build.__name__}_trained.ms"))
        np.savez(Path(folder, f"{build.__name__}.npz"), *(x.numpy() for x in batches[0]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in (resnet, "sgd", 1e-3), (minilm, "adam", 2e-5), (long_minilm, "sgd", 1e-3):
        compare(*case, *sys.argv[1:] or [None])
