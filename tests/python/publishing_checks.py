"""Publishes and fetches PyTorch's tensors, on a GPU if there is one."""

import torch
from processes import job_settings

import pslite

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 8),
        torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
        torch.nn.BatchNorm1d(8),
        torch.nn.Linear(8, 50),
        torch.nn.Linear(5, 7).bfloat16(),
    )
    model[3].weight = model[0].weight
    model[2].num_batches_tracked += seed
    model.register_buffer("empty", torch.empty(0, 3))
    model.register_buffer("mask", torch.rand(9) > 0.5)
    model.register_buffer("small", torch.randn(9).to(torch.float8_e4m3fn))
    model.register_buffer("lazy", torch.randn(4, dtype=torch.cfloat).conj())
    return model.to(DEVICE)


def assert_equal(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tolist() == tensor.tolist(), name


def assert_refused(node, tensor, kind, words):
    try:
        node.fetch("policy", out={"wrong": tensor})
    except kind as error:
        message = str(error)
    assert "out['wrong']" in message
    assert words in message


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


with pslite.start(**job_settings(1, PSLITE_RANK=0)) as node:
    node.aggregate()
    trained, reader = make_model(1).state_dict(), make_model(2)
    assert not trained["1.weight"].is_contiguous()
    assert node.publish("policy", trained).wait() == 1
    assert node.fetch("policy", out=reader.state_dict(keep_vars=True)).wait() == 1
    assert_equal(reader.state_dict(), trained)

    with torch.inference_mode():
        frozen = make_model(3).state_dict()
    node.fetch("policy", out=frozen).wait()
    assert_equal(frozen, trained)

    fetched = node.fetch("policy", framework="torch").wait()
    assert_equal(fetched, trained)
    assert fetched["0.weight"].data_ptr() == fetched["3.weight"].data_ptr()
    arrays = node.fetch("policy").wait()
    assert arrays["4.weight"].tolist() == trained["4.weight"].view(torch.uint16).tolist()
    assert arrays["small"].dtype == "uint8"

    assert_refused(node, torch.ones(1).expand(3), ValueError, "expanded")
    assert_refused(node, torch.ones(3).to_sparse(), TypeError, "sparse")
    assert_refused(node, torch.ones(3, device="meta"), TypeError, "is on meta")
    assert_refused(node, torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), TypeError, "Wrapper")
print("all checks passed")
