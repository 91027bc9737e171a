"""Models of images."""

from collections import OrderedDict
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


class Excite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Sequential(
            nn.Linear(channels, channels // 2), nn.ReLU(), nn.Linear(channels // 2, channels)
        )

    def forward(self, x):
        b, c, _, _ = x.size()
        y = self.fc(self.pool(x).view(b, c)).sigmoid().view(b, c, 1, 1)
        return x * y.expand_as(x)


class PreActivated(nn.Module):
    def __init__(self, inputs, planes, stride):
        super(PreActivated, self).__init__()  # noqa: UP008
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, planes, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(planes, momentum=0.01)
        self.conv2 = nn.Conv2d(planes, planes, 3, padding="same")
        self.excite = Excite(planes)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != planes:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, planes, 1, stride))

    def forward(self, x):
        out = self.conv1(F.relu(self.bn1(x)))
        out = self.conv2(F.dropout(F.relu(self.bn2(out)), 0.1, self.training))
        return self.excite(out) + self.shortcut(x)


class SmallResNet(nn.Module):
    def __init__(self, widths, depth, classes):
        super().__init__()
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        blocks, inputs = [], widths[0]
        for i, width in enumerate(widths):
            for j in range(depth):
                blocks.append(PreActivated(inputs, width, 2 if i and not j else 1))
                inputs = width
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(inputs, classes)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        x = F.avg_pool2d(x, x.size()[3])
        return self.head(x.view(x.size(0), -1))


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.GroupNorm(2, outputs),  # small batches suit it
            nn.SiLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, padding_mode="reflect"),
            nn.LeakyReLU(0.2, inplace=True),
        )


class UNet(nn.Module):
    def __init__(self, channels=3, widths=(16, 32, 64), bilinear=False):
        super().__init__()
        self.downs, self.ups, self.merges = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        inputs = channels
        for width in widths:
            self.downs.append(DoubleConv(inputs, width))
            inputs = width
        for width in reversed(widths[:-1]):
            if bilinear:
                self.ups.append(nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True))
            else:
                self.ups.append(nn.ConvTranspose2d(inputs, inputs, kernel_size=2, stride=2))
            self.merges.append(DoubleConv(inputs + width, width))
            inputs = width
        self.out = nn.Conv2d(inputs, channels, 1)

    def forward(self, x):
        skips = []
        for down in self.downs[:-1]:
            x = down(x)
            skips.append(x)
            x = F.max_pool2d(x, 2)
        x = self.downs[-1](x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x, skip = up(x), skips.pop()
            dy, dx = skip.size()[2] - x.size()[2], skip.shape[-1] - x.shape[-1]
            x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
            x = merge(torch.cat([skip, x], dim=1))
        return self.out(x)


def drop_path(x, rate, training):
    if rate == 0.0 or not training:
        return x
    kept = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(1 - rate)
    return x * kept.div_(1 - rate)


class Encoder(nn.Module):
    def __init__(self, dim, heads, ratio, rate, norm_layer, act_layer=nn.GELU):
        super().__init__()
        self.rate = rate
        self.norm1, self.norm2 = norm_layer(dim), norm_layer(dim)
        self.attn = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.mlp = nn.Sequential(
            OrderedDict(
                [
                    ("fc1", nn.Linear(dim, int(dim * ratio))),
                    ("act", act_layer()),
                    ("fc2", nn.Linear(int(dim * ratio), dim)),
                ]
            )
        )

    def forward(self, x):
        y = self.norm1(x)
        y, _ = self.attn(y, y, y, need_weights=False)
        x = x + drop_path(y, self.rate, self.training)
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    def __init__(self, size=224, patch=16, dim=192, depth=12, heads=3, ratio=4.0, classes=10):
        super().__init__()
        norm_layer = partial(nn.LayerNorm, eps=1e-6)
        self.patches = nn.Conv2d(3, dim, patch, stride=patch)
        self.cls = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(torch.randn(1, (size // patch) ** 2 + 1, dim) * 0.02)
        rates = [x.item() for x in torch.linspace(0, 0.1, depth)]
        self.blocks = nn.Sequential(*[Encoder(dim, heads, ratio, r, norm_layer) for r in rates])
        self.norm = norm_layer(dim)
        self.head = nn.Linear(dim, classes) if classes else nn.Identity()
        nn.init.trunc_normal_(self.cls, std=0.02)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat((self.cls.expand(x.shape[0], -1, -1), x), dim=1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class VAE(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, width, 4, 2, 1),
            nn.ReLU(True),
            nn.Conv2d(width, 2 * width, 3, 2, 1),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(2 * width * 4, 2 * latent),
            nn.BatchNorm1d(2 * latent),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, 2 * width * 4),
            nn.Unflatten(1, (2 * width, 2, 2)),
            nn.ConvTranspose2d(2 * width, width, 3, 2, 1, output_padding=1),
            nn.ELU(),
            nn.ConvTranspose2d(width, 1, 4, 2, 1),
        )

    def encode(self, x):
        return self.encoder(x).chunk(2, dim=1)

    def decode(self, z):
        return torch.sigmoid(self.decoder(z))

    def forward(self, x):
        mean, log_var = self.encode(x)
        z = mean
        if self.training:
            z = mean + torch.exp(0.5 * log_var) * torch.randn_like(mean)
        return self.decode(z), mean, log_var
