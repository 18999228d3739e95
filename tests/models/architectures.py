"""Well-known networks at any width, for the tests and the benchmark."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def conv_norm(inputs, outputs, size, stride=1, groups=1, activation=None):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    layers = [conv, nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = conv_norm(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_norm(outputs, outputs, 3)
        self.downsample = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """Its parameters have the names that published checkpoints use."""

    def __init__(self, width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = conv_norm(3, width, 7, 2)
        for at, (inputs, outputs) in enumerate(pairwise([width, *(width << n for n in range(4))])):
            blocks = BasicBlock(inputs, outputs, 2 if at else 1), BasicBlock(outputs, outputs, 1)
            self.add_module(f"layer{at + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 4, 1),
            nn.SiLU(),
            nn.Conv2d(channels // 4, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x):
        return x * self.gate(x)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion, excites):
        super().__init__()
        hidden, activation = inputs * expansion, nn.Hardswish if excites else nn.ReLU6
        self.is_residual = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            conv_norm(inputs, hidden, 1, activation=activation) if expansion > 1 else nn.Identity(),
            conv_norm(hidden, hidden, 5 if excites else 3, stride, hidden, activation),
            SqueezeExcite(hidden) if excites else nn.Identity(),
            conv_norm(hidden, outputs, 1),
        )

    def forward(self, x):
        return x + self.body(x) if self.is_residual else self.body(x)


# The expansion, outputs, repeats and stride of each stage.
MOBILENET_V2 = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet(stages=MOBILENET_V2, features=1280, classes=1000, excites=False):
    """MobileNetV2, or with `excites` one whose blocks are those of V3."""
    inputs, layers = 32, [conv_norm(3, 32, 3, 2, activation=nn.ReLU6)]
    for expansion, outputs, repeats, stride in stages:
        for at in range(repeats):
            layers.append(
                InvertedResidual(inputs, outputs, 1 if at else stride, expansion, excites)
            )
            inputs = outputs
    layers.append(conv_norm(inputs, features, 1, activation=nn.ReLU6))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(features, classes)
    return nn.Sequential(*layers, *head)


def in_int8(model, batches):
    """Quantize weights and activations, with the scales that these arguments call for."""
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(model.eval(), mapping, batches[0])
    for batch in batches:
        observed(*batch)
    return quantize_fx.convert_fx(observed)


def int8_mobilenet():
    return in_int8(with_trained_norms(mobilenet()), [(torch.randn(4, 3, 224, 224),)])


def double_conv(inputs, outputs):
    first = conv_norm(inputs, outputs, 3, activation=nn.ReLU)
    return nn.Sequential(first, conv_norm(outputs, outputs, 3, activation=nn.LeakyReLU))


class UNet(nn.Module):
    """It goes up once by a transposed convolution and once by interpolation."""

    def __init__(self, width=32):
        super().__init__()
        self.down1, self.down2 = double_conv(3, width), double_conv(width, 2 * width)
        self.bottom = double_conv(2 * width, 4 * width)
        self.grow = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.up2, self.up1 = double_conv(4 * width, 2 * width), double_conv(3 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        fine = self.down1(x)
        coarse = self.down2(functional.max_pool2d(fine, 2))
        x = self.grow(self.bottom(functional.max_pool2d(coarse, 2)))
        x = functional.pad(x, [0, coarse.size(3) - x.size(3), 0, coarse.size(2) - x.size(2)])
        x = self.up2(torch.cat([coarse, x], 1))
        x = functional.interpolate(x, size=fine.shape[2:], mode="bilinear")
        return self.head(self.up1(torch.cat([fine, x], 1))).softmax(1)


class DetectorHead(nn.Module):
    """A feature pyramid, boxes decoded from a grid, and the best of them that score enough."""

    def __init__(self, width=16, classes=3):
        super().__init__()
        self.lateral, self.top = nn.Conv2d(8, width, 1), nn.Conv2d(8, width, 3, 2, 1)
        self.tower = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()
        )
        self.predict = nn.Conv2d(width, 4 + classes, 3, padding=1)

    def decode(self, level, stride: float):
        raw = self.predict(self.tower(level)).permute(0, 2, 3, 1)
        lines = [torch.arange(raw.size(1)), torch.arange(raw.size(2))]
        rows, columns = torch.meshgrid(lines, indexing="ij")
        centres = (raw[..., :2].sigmoid() + torch.stack([columns, rows], -1)) * stride
        halves = raw[..., 2:4].clamp(max=4.0).exp() * stride / 2
        boxes = torch.cat([centres - halves, centres + halves, raw[..., 4:].sigmoid()], -1)
        return boxes.flatten(1, 2)

    def forward(self, x):
        top = self.top(x)
        fine = self.lateral(x) + functional.interpolate(top, scale_factor=2.0)
        found = torch.cat([self.decode(fine, 8.0), self.decode(top, 16.0)], 1)[0]
        scores, labels = found[:, 4:].max(1)
        scores, best = scores.topk(20)
        kept = best[scores > 0.6]
        return found[kept, :4].clamp(0, 128), labels[kept], scores


class Translator(nn.Module):
    def __init__(self, width=32, heads=4, layers=2, **options):
        super().__init__()
        self.embed = nn.Embedding(50, width, padding_idx=0)
        self.transformer = nn.Transformer(width, heads, layers, layers, 4 * width, **options)
        self.head = nn.Linear(width, 50)

    def forward(self, source, target):
        causal = torch.ones(target.size(1), target.size(1), dtype=torch.bool).triu(1)
        pair = self.embed(source), self.embed(target)
        if not self.transformer.batch_first:
            pair = pair[0].transpose(0, 1), pair[1].transpose(0, 1)
        padding = source == 0
        decoded = self.transformer(pair[0], pair[1], tgt_mask=causal, src_key_padding_mask=padding)
        return self.head(decoded).log_softmax(-1)


class Tagger(nn.Module):
    """A recurrent network over packed sentences."""

    def __init__(self, recurrent=nn.LSTM, width=16):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.rnn = recurrent(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, 5)

    def forward(self, tokens):
        lengths = (tokens != 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, True, False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True)[0])


class FirstOutput(nn.Module):
    """Makes a model of `transformers` traceable."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x, mask=None):
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **masks, **self.options)[0]


def with_trained_norms(model):
    """Put `model` in evaluation mode, with batch norms that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.8, 2)
            nn.init.uniform_(module.running_var, 0.3, 1)
            nn.init.normal_(module.bias, std=0.2)
            nn.init.normal_(module.running_mean, std=0.2)
    return model.eval()
