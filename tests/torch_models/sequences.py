"""Models of sequences."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Tagger(nn.Module):
    def __init__(self, vocabulary, width, hidden, tags, cell=nn.LSTM, layers=1):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width, padding_idx=0)
        self.rnn = cell(width, hidden, layers, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * hidden, tags)

    def forward(self, words):
        states, _ = self.rnn(self.embed(words))
        return F.log_softmax(self.out(states), dim=-1)


class Positions(nn.Module):
    def __init__(self, width, longest=32):
        super().__init__()
        table = torch.zeros(longest, width)
        position = torch.arange(longest, dtype=torch.float).unsqueeze(1)
        rates = torch.exp(torch.arange(0, width, 2).float() * (-math.log(10000.0) / width))
        table[:, 0::2] = torch.sin(position * rates)
        table[:, 1::2] = torch.cos(position * rates)
        self.register_buffer("table", table.unsqueeze(0))

    def forward(self, x):
        return x + self.table[:, : x.size(1)]


class Classifier(nn.Module):
    def __init__(self, vocabulary, width, heads, depth):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = Positions(width)
        layer = nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.conv = nn.Conv1d(width, width, 3, padding=1, groups=2)
        self.out = nn.Linear(width, 2)
        for p in self.parameters():
            if p.dim() > 1:
                nn.init.xavier_uniform_(p)

    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(words.size(1))
        x = self.encoder(self.positions(self.embed(words)), mask, is_causal=True)
        x = self.conv(x.transpose(1, 2)).max(dim=2).values
        return self.out(x)


class RMSNorm(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return (x * scale).type_as(x) * self.weight


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(x)


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.size, self.repeats = args.dim // args.heads, args.heads // args.kv_heads
        self.wq = nn.Linear(args.dim, args.dim, bias=False)
        self.wk = nn.Linear(args.dim, args.kv_heads * self.size, bias=False)
        self.wv = nn.Linear(args.dim, args.kv_heads * self.size, bias=False)
        self.wo = nn.Linear(args.dim, args.dim, bias=False)

    def forward(self, x, turns, mask):
        batch, length, _ = x.shape
        q, k, v = (w(x).view(batch, length, -1, self.size) for w in (self.wq, self.wk, self.wv))
        q, k = rotate(q, turns), rotate(k, turns)
        k, v = (each.repeat_interleave(self.repeats, dim=2) for each in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(self.size)
        scores += mask
        y = torch.matmul(scores.softmax(-1), v.permute(0, 2, 1, 3))
        return self.wo(y.transpose(1, 2).reshape(batch, length, -1))


class Layer(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.attention = Attention(args)
        self.gate_up = nn.Linear(args.dim, 2 * args.hidden, bias=False)
        self.down = nn.Linear(args.hidden, args.dim, bias=False)
        self.norms = nn.ModuleList(RMSNorm(args.dim, args.eps) for _ in range(2))

    def forward(self, x, turns, mask):
        x = x + self.attention(self.norms[0](x), turns, mask)
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    """It does not keep its arguments."""

    def __init__(self, args):
        super().__init__()
        self.embed = nn.Embedding(args.vocabulary, args.dim)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.depth))
        self.norm = RMSNorm(args.dim, args.eps)
        size = args.dim // args.heads
        rates = 1.0 / (10000 ** (torch.arange(0, size, 2).float() / size))
        angles = torch.outer(torch.arange(args.longest).float(), rates)
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, tokens):
        length = tokens.shape[1]
        turns = torch.polar(torch.ones_like(self.angles), self.angles)[:length]
        mask = torch.full((length, length), float("-inf"), device=tokens.device).triu_(1)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, turns, mask)
        return F.linear(self.norm(x), self.embed.weight)
