"""Layers of torch.nn, scripted, traced, frozen and quantized, against torch on both back ends."""

import pickle
import warnings

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ivalue
from tests.script.oracle import archive_of, assert_same, check, saved, torch_load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


TOKENS = torch.tensor([[1, 5, 2], [0, 3, 3]])
IMAGES, SEQUENCES = noise(2, 4, 8, 8), noise(5, 2, 8)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Dropout2d(), nn.Conv2d(6, 4, 3, padding="same"), nn.Hardswish()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3), nn.LogSoftmax(dim=1)),
    )


def upsampling():
    return nn.Sequential(
        *(nn.ReflectionPad2d(1), nn.ConvTranspose2d(4, 8, 2, stride=2), nn.InstanceNorm2d(8)),
        *(nn.PixelShuffle(2), nn.Upsample(scale_factor=0.5, mode="bilinear"), nn.GroupNorm(1, 2)),
        *(nn.PReLU(), nn.AvgPool2d(3, ceil_mode=True), nn.Upsample(size=(5, 9)), nn.Tanh()),
    )


def audio():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3, dilation=2, padding=2, padding_mode="circular"), nn.GLU(dim=1)),
        *(nn.BatchNorm1d(2), nn.LeakyReLU(), nn.LayerNorm(8), nn.GELU("tanh"), nn.Softplus()),
    )


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(8, 4, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor):
        output, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output), state


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 4, **options), nn.Linear(8, 2)

    def forward(self, x: Tensor):
        output, (hidden, cell) = self.rnn(x)
        return output, hidden, cell, self.head(x)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)

    def forward(self, x: Tensor, padding: Tensor):
        return self.encoder(x, src_key_padding_mask=padding)


LAYERS = {
    "convolutional": (convolutional, IMAGES),
    "upsampling": (upsampling, IMAGES),
    "audio": (audio, SEQUENCES),
    "embedding": (lambda: nn.Sequential(nn.Embedding(6, 4, padding_idx=0), nn.RMSNorm(4)), TOKENS),
    "embedding_bag": (lambda: nn.EmbeddingBag(6, 4), TOKENS),
    "lstm": (lambda: Recurrent(num_layers=2, bidirectional=True, proj_size=2), SEQUENCES),
    "packed_gru": (Packed, SEQUENCES, torch.tensor([3, 5])),
    "gru_cell": (lambda: nn.GRUCell(8, 3), SEQUENCES[0]),
    "attention": (lambda: nn.MultiheadAttention(8, 2), SEQUENCES, SEQUENCES, SEQUENCES),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), SEQUENCES),
    "decoder": (lambda: nn.TransformerDecoderLayer(8, 2, 16), SEQUENCES, SEQUENCES),
    "bilinear": (lambda: nn.Bilinear(8, 8, 3), SEQUENCES, SEQUENCES),
    "loss": (nn.CrossEntropyLoss, SEQUENCES[:, 0], torch.tensor([0, 7, 2, 2, 1])),
}


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, form):
    make, *arguments = LAYERS[name]
    torch.manual_seed(0)
    module = make().eval()
    if form == "frozen":
        module = torch.jit.freeze(torch.jit.script(module))
    check(archive_of(module, *arguments * (form == "traced")), arguments, arguments)


def test_a_padded_batch_goes_through_nested_tensors():
    arguments = SEQUENCES, torch.tensor([[False, True], [False, False]])[[0, 1, 1, 0, 1]]
    check(archive_of(Padded().eval()), arguments, arguments)


def test_training_updates_running_statistics():
    layers = nn.Sequential(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True))
    data = archive_of(layers)
    theirs, ours = torch_load(data), ivalue.load(data)
    for mode in True, True, False, True, False:
        expected = theirs.train(mode)(IMAGES).detach()
        assert_same(ours.train(mode)(IMAGES.numpy()), expected, "numpy")
    assert_same(ours.state_dict(), dict(theirs.state_dict()), "numpy")
    assert ours[0].num_batches_tracked == 3


def test_an_embedding_with_a_largest_norm_changes_its_table():
    data = archive_of(nn.Embedding(6, 4, max_norm=0.5))
    theirs, ours = torch_load(data), ivalue.load(data)
    assert_same(ours(TOKENS.numpy()), theirs(TOKENS).detach(), "numpy")
    assert_same(ours.weight, theirs.weight.detach(), "numpy")


def _dynamic(dtype):
    return torch.ao.quantization.quantize_dynamic(Recurrent().eval(), dtype=dtype), SEQUENCES


def _static():
    stubs = torch.ao.quantization
    layers = nn.Conv2d(4, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    module = nn.Sequential(stubs.QuantStub(), *layers, stubs.DeQuantStub()).eval()
    module.qconfig = stubs.get_default_qconfig()
    stubs.prepare(module, inplace=True)(IMAGES)
    return stubs.convert(module), IMAGES


QUANTIZED = {
    "dynamic_int8": lambda: _dynamic(torch.qint8),
    "dynamic_half": lambda: _dynamic(torch.float16),
    "static": _static,
}


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_layers_run_and_save(name, form):
    torch.manual_seed(0)
    module, x = QUANTIZED[name]()
    if form == "frozen":
        module = torch.jit.freeze(torch.jit.script(module))
    data = archive_of(module, *[x] * (form == "traced"))
    check(data, [x], tolerance=2e-2)
    for tensors in "numpy", "torch":
        sent = pickle.loads(pickle.dumps(ivalue.load(data, tensors=tensors).fork()))
        again = torch_load(saved(sent))
        assert_same(again(x), torch_load(data)(x), "torch", 0)


def _shift_input(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] + 1


def _watch_input(module, inputs: tuple[Tensor]) -> None:
    assert inputs[0].dim() > 0


def _double_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] * 2,)


def _negate_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return inputs[0].sum() - output


def test_hooks_run_on_calls_but_not_on_forward():
    outer = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    for module in outer, outer[0]:
        for hook in _shift_input, _watch_input, _double_input:
            module.register_forward_pre_hook(hook)
        module.register_forward_hook(_negate_output)
    data = archive_of(outer)
    check(data, [SEQUENCES])
    check(data, [SEQUENCES], method="forward")
    assert ivalue.load(data).method_names() == ["forward", "__len__"]


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Containers(nn.Module):
    chosen: Layer

    def __init__(self):
        super().__init__()
        self.chosen = nn.Tanh()
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.ReLU(), nn.Sigmoid()])
        self.named = nn.ModuleDict(
            {"from": nn.ELU(), "lambda": nn.Tanh(), "async": nn.SiLU(), "a b-c": nn.ReLU()}
        )
        self.scales = nn.ParameterList([nn.Parameter(noise(8)) for _ in range(2)])
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.layers[0].weight

    def forward(self, x: Tensor, at: int, key: str):
        by_position: Layer = self.layers[at]
        by_name: Layer = self.named[key]
        results = {"position": by_position.forward(x), "name": by_name.forward(x)}
        for name, layer in self.named.items():
            results[name] = layer(x)
        for scale in self.scales:
            x = self.tied(x) * scale
        return results, self.chosen.forward(x), len(self.layers), key in self.named


def test_containers_and_interfaces():
    x = SEQUENCES
    calls = (x, 0, "from"), (x, 2, "a b-c"), (x, 1, "async"), (x, 3, "from"), (x, 1, "none")
    check(archive_of(Containers()), *calls)


def test_a_submodule_behind_an_interface_can_be_swapped():
    module = ivalue.load(archive_of(Containers()))
    before = module(SEQUENCES.numpy(), 0, "from")[1]
    module.chosen = module.named["a b-c"]
    after = module(SEQUENCES.numpy(), 0, "from")[1]
    assert before.min() < 0 <= after.min()
    with pytest.raises(ivalue.ConversionError, match="same archive"):
        module.chosen = ivalue.load(archive_of(nn.ReLU()))


def test_a_mobile_archive_loads_from_its_source():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.jit.trace(convolutional().eval(), IMAGES)
        data = module._save_to_buffer_for_lite_interpreter()
    assert_same(ivalue.load(data)(IMAGES.numpy()), module(IMAGES).detach(), "numpy")
