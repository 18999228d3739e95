"""What `allow` accepts."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache

from ivalue.errors import UsageError, describe
from ivalue.formats.audit.danger import danger_of, expand_braces

TORCH_NN = "torch.nn"

# Listed one by one: `torch.nn` also leads to `torch.nn.modules.module.torch.load`, and the like.
_LAYERS = """
    activation.{CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
        LogSoftmax Mish MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax
        Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold}
    adaptive.{AdaptiveLogSoftmaxWithLoss}
    batchnorm.{BatchNorm1d BatchNorm2d BatchNorm3d LazyBatchNorm1d LazyBatchNorm2d
        LazyBatchNorm3d SyncBatchNorm}
    channelshuffle.{ChannelShuffle}
    container.{Container ModuleDict ModuleList ParameterDict ParameterList Sequential}
    conv.{Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d LazyConv1d
        LazyConv2d LazyConv3d LazyConvTranspose1d LazyConvTranspose2d LazyConvTranspose3d}
    distance.{CosineSimilarity PairwiseDistance}
    dropout.{AlphaDropout Dropout Dropout1d Dropout2d Dropout3d FeatureAlphaDropout}
    flatten.{Flatten Unflatten}
    fold.{Fold Unfold}
    instancenorm.{InstanceNorm1d InstanceNorm2d InstanceNorm3d LazyInstanceNorm1d
        LazyInstanceNorm2d LazyInstanceNorm3d}
    linear.{Bilinear Identity LazyLinear Linear}
    linear_cross_entropy_options.{LinearCrossEntropyOptions}
    loss.{BCELoss BCEWithLogitsLoss CTCLoss CosineEmbeddingLoss CrossEntropyLoss GaussianNLLLoss
        HingeEmbeddingLoss HuberLoss KLDivLoss L1Loss LinearCrossEntropyLoss MSELoss
        MarginRankingLoss MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss NLLLoss
        NLLLoss2d PoissonNLLLoss SmoothL1Loss SoftMarginLoss TripletMarginLoss
        TripletMarginWithDistanceLoss}
    module.{Module}
    normalization.{CrossMapLRN2d GroupNorm LayerNorm LocalResponseNorm RMSNorm}
    padding.{CircularPad1d CircularPad2d CircularPad3d ConstantPad1d ConstantPad2d ConstantPad3d
        ReflectionPad1d ReflectionPad2d ReflectionPad3d ReplicationPad1d ReplicationPad2d
        ReplicationPad3d ZeroPad1d ZeroPad2d ZeroPad3d}
    pixelshuffle.{PixelShuffle PixelUnshuffle}
    pooling.{AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d
        AdaptiveMaxPool2d AdaptiveMaxPool3d AvgPool1d AvgPool2d AvgPool3d FractionalMaxPool2d
        FractionalMaxPool3d LPPool1d LPPool2d LPPool3d MaxPool1d MaxPool2d MaxPool3d MaxUnpool1d
        MaxUnpool2d MaxUnpool3d}
    rnn.{GRU GRUCell LSTM LSTMCell RNN RNNBase RNNCell RNNCellBase}
    sparse.{Embedding EmbeddingBag}
    transformer.{Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
        TransformerEncoderLayer}
    upsampling.{Upsample UpsamplingBilinear2d UpsamplingNearest2d}
    linear.{NonDynamicallyQuantizableLinear _LinearWithBias}
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    logsigmoid mish prelu relu relu6 rrelu selu sigmoid silu softmax softmin softplus softshrink
    softsign tanh tanhshrink threshold _threshold gumbel_softmax
"""
_BUILT_INS = "torch._C._VariableFunctionsClass"
_OTHERS = f"""
    torch.nn.parameter.{{Buffer Parameter UninitializedBuffer UninitializedParameter}}
    torch.nn.parallel.data_parallel.DataParallel torch.nn.modules.module._WrappedHook
    torch.utils.hooks.RemovableHandle torch.nn.backends.thnn._get_thnn_function_backend {_BUILT_INS}
"""
_LAZY_HOOKS = ("_infer_parameters", "_lazy_load_hook")


@cache
def torch_nn_names() -> frozenset[str]:
    """Return the names that pickles of the stock layers and their activation functions hold."""
    layers = [f"torch.nn.modules.{name}" for name in expand_braces(_LAYERS)]
    hooks = [f"{layer}.{hook}" for layer in layers if ".Lazy" in layer for hook in _LAZY_HOOKS]
    functions = [
        f"{home}.{name}{in_place}"
        for home in ("torch.nn.functional", "torch._C._nn", _BUILT_INS)
        for name in _ACTIVATIONS.split()
        for in_place in ("", "_")
    ]
    return frozenset([*layers, *hooks, *functions, *expand_braces(_OTHERS)])


class Allowed:
    """Names, patterns of names, the set `torch.nn`, and the kinds `code` and `extra`."""

    def __init__(self, given: str | Iterable[str]) -> None:
        texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
        for text in texts:
            if not isinstance(text, str):
                raise UsageError(f"allow takes names and patterns, got {describe(text)}")
        words = {word.strip() for text in texts for word in text.split(",")}
        self.kinds = words & {"code", "extra"}
        self._patterns = words - self.kinds - {TORCH_NN}
        self._names = self._patterns | (torch_nn_names() if TORCH_NN in words else set())

    def has_name(self, name: str) -> bool:
        """A dangerous name is allowed only where it is spelled out."""
        if name in self._names:
            return True
        return any(fnmatchcase(name, each) for each in self._patterns) and not danger_of(name)
