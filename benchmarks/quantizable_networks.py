"""ResNet-18 and MobileNetV2, built from the modules that MegEngine's quantizer converts."""

import megengine.functional as F
import megengine.module as M

from benchmarks.networks import MOBILENET_STAGES


def build_conv(inputs, outputs, window=3, stride=1, groups=1, relu=True):
    layer = M.ConvBnRelu2d if relu else M.ConvBn2d
    return layer(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)


class Residual(M.Module):
    def __init__(self, body, shortcut, mode):
        super().__init__()
        self.body, self.shortcut, self.add = M.Sequential(*body), shortcut, M.Elemwise(mode)

    def forward(self, x):
        return self.add(self.body(x), self.shortcut(x))


class Classifier(M.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.features = M.Sequential(M.QuantStub(), *layers)
        self.head = M.Sequential(M.Linear(width, 1000), M.DequantStub())

    def forward(self, x):
        return self.head(F.flatten(F.avg_pool2d(self.features(x), 7), 1))


def build_quantizable_network(name):
    if name == "resnet18":
        layers, width = [build_conv(3, 64, 7, 2), M.MaxPool2d(3, 2, 1)], 64
        for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = outputs // width
            body = [build_conv(width, outputs, 3, stride), build_conv(outputs, outputs, relu=False)]
            shortcut = build_conv(width, outputs, 1, 2, relu=False) if stride > 1 else M.Identity()
            layers.append(Residual(body, shortcut, "fuse_add_relu"))
            width = outputs
        return Classifier(layers, width)
    layers, width = [build_conv(3, 32, 3, 2)], 32
    for expansion, outputs, depth, stride in MOBILENET_STAGES:
        for block in range(depth):
            wide = width * expansion
            body = [build_conv(width, wide, 1)] if expansion > 1 else []
            body.append(build_conv(wide, wide, 3, 1 if block else stride, groups=wide))
            body.append(build_conv(wide, outputs, 1, relu=False))
            layers += [Residual(body, M.Identity(), "add")] if block else body
            width = outputs
    return Classifier([*layers, build_conv(width, 1280, 1)], 1280)
