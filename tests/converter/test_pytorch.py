"""PyTorch modules as sources. These need the extra `torch`."""

import shutil
import sys

import numpy as np
import pytest

import opulate
from support.command import EXAMPLES, invoke

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def net():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())


def test_a_module_is_converted_as_it_evaluates_and_keeps_its_mode():
    module, x = net(), torch.randn(5, 3, 6, 6)
    free = ({0: torch.export.Dim.DYNAMIC},)
    model = opulate.convert(module, example_inputs=(x[:2],), dynamic_shapes=free, nhwc_inputs=True)
    assert all(part.training for part in module.modules()) and not module[1].running_mean.any()
    found = opulate.Session(model).run([x.permute(0, 2, 3, 1).numpy()])["output"]
    np.testing.assert_allclose(found, module.eval()(x).detach(), atol=1e-5)


def test_a_module_that_tracing_changes_is_refused():
    class Counting(torch.nn.Module):
        def forward(self, x):
            return x + (1 if torch.compiler.is_exporting() else 2)

    with pytest.raises(opulate.ConversionError, match="'output' against PyTorch"):
        opulate.convert(Counting(), example_inputs=torch.randn(3))
    with pytest.raises(opulate.InputError, match="needs example_inputs"):
        opulate.convert(Counting())


def test_a_pt2_is_loaded_by_its_name_alone(tmp_path):
    program = torch.export.export(net().eval(), (torch.randn(1, 3, 6, 6),))
    assert opulate.verify(program, opulate.convert(program)).ok
    torch.export.save(program, tmp_path / "net.pt2")
    assert "verified against PyTorch" in invoke("convert", tmp_path / "net.pt2").out
    with pytest.raises(opulate.FormatError, match="can run code"):
        opulate.convert(shutil.copy(tmp_path / "net.pt2", tmp_path / "net.onnx"))


def test_the_chat_example_starts_from_a_cache_that_is_not_empty(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES / "pretrained")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **sizes)
    module = transformers.LlamaForCausalLM(config)
    session = opulate.Session(__import__("chat").convert(module))
    del sys.modules["chat"]
    cache = [np.zeros((1, 2, 1, 8), np.float32)] * 2
    for tokens in [3, 4], [9]:
        logits, *cache = session.run([[tokens], *cache]).values()
    expected = module(torch.tensor([[3, 4, 9]])).logits[:, -1:].detach()
    np.testing.assert_allclose(logits, expected, atol=1e-3)
