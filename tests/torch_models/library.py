"""Models in the style of a library, with makers, settings for each stage, and named layers."""

from torch import nn

MADE = []


class Stage:
    """It does not keep its arguments."""

    def __init__(self, width, depth, kind):
        self.widths = [width] * depth
        self.is_gated = kind == "gated"


class Net(nn.Module):
    def __init__(self, stages, classes=10):
        super().__init__()
        layers, inputs = [], 3
        for stage in stages:
            for width in stage.widths:
                layers += [nn.Conv2d(inputs, width, 1), nn.SiLU() if stage.is_gated else nn.ReLU()]
                inputs = width
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(inputs, classes)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


def _net(width, **kwargs):
    model = Net([Stage(4, 1, "plain"), Stage(width, 2, "gated")], **kwargs)
    MADE.append(model)
    return model


def narrow_net(**kwargs):
    return _net(2, **kwargs)


def wide_net(**kwargs):
    return _net(6, **kwargs)


class Norm(nn.LayerNorm):
    def __init__(self, width):
        nn.LayerNorm.__init__(self, width, eps=0.5)

    def forward(self, x):
        return 2 * nn.LayerNorm.forward(self, x)


class Squash(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.norm = Norm(3)
        self.act = nn.Tanh()


class Named(nn.ModuleDict):
    def __init__(self, depth):
        super().__init__()
        for i in range(depth):
            self.add_module(f"layer{i}", Squash() if i == 2 else nn.Linear(3, 3))

    def forward(self, x):
        for layer in self.values():
            x = x + layer(x)
        return x
