"""Small PyTorch models of the kinds that people export. Their inputs have the batch first."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            *(nn.Conv1d(5, 6, 3, padding=1), nn.ReLU(), nn.BatchNorm1d(6), nn.MaxPool1d(2))
        )
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        y, (h, _) = self.lstm(self.front(x.transpose(1, 2)).transpose(1, 2))
        return self.head(self.norm(y.mean(1))).log_softmax(-1), h[-1]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(11, 5), nn.GRU(5, 4, bidirectional=True)
        self.head = nn.Linear(8, 6)

    def forward(self, tokens, lengths):
        packed = rnn.pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True)
        y, _ = rnn.pad_packed_sequence(self.gru(packed)[0], batch_first=True)
        return self.head(y).softmax(-1).topk(2)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))
        self.gru, self.activation = nn.GRU(9, 9, batch_first=True), nn.PReLU()
        self.norm, self.back = nn.GroupNorm(3, 9), nn.ConvTranspose1d(9, 1, 16, 8)

    def forward(self, audio):
        padded = functional.pad(audio[:, None], (8, 8), "reflect")[:, 0]
        spectrum = torch.stft(padded, 16, 8, window=self.window, center=False, return_complex=False)
        magnitudes = (spectrum.square().sum(-1) + 1e-6).sqrt()
        mask = self.gru(self.norm(magnitudes.log()).transpose(1, 2))[0].transpose(1, 2)
        return (self.back(self.activation(mask) * magnitudes),)


class Attender(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.lstm = nn.Linear(5, 8), nn.LSTM(8, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        y, _ = self.lstm(functional.gelu(self.rnn(x)))
        future = torch.ones(y.size(1), y.size(1), dtype=torch.bool).triu(1)
        return (
            functional.normalize(self.attention(y, y, y, attn_mask=future)[0].cumsum(1), dim=1),
        )


class _OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm = nn.Linear(9, 8), nn.LayerNorm(8)

    def step(self, x, h):
        keep, new = self.norm(self.gates(torch.cat([x, h], -1))).chunk(2, -1)
        return keep.sigmoid() * h + new.tanh()


class Appending(_OwnCell):
    def forward(self, x):
        h, outputs = x.new_zeros(x.size(0), 4), []
        for t in range(x.size(1)):
            h = self.step(x[:, t], h)
            outputs.append(h)
        return torch.stack(outputs, 1), h


class Unbinding(_OwnCell):
    def forward(self, x):
        h, outputs = torch.zeros(x.size(0), 4), []
        frames = x.unbind(1)
        for t in range(len(frames)):
            h = self.step(frames[t].reshape(-1, 5), h)
            outputs.append(h)
        return torch.stack(outputs), h


class Writing(_OwnCell):
    def forward(self, x):
        h, y = torch.zeros(x.size(0), 4), torch.zeros(x.size(0), x.size(1), 4)
        for t in range(x.size(1)):
            h = self.step(x[:, t : t + 1].squeeze(1), h)
            y[:, t] = h
        return y, h


class Skipping(_OwnCell):
    def forward(self, x):
        h = torch.zeros(x.size(0), 4)
        for t in range(x.size(1) - 1, -1, -1):
            if x[:, t].sum() > 0:
                h = self.step(x[:, t], h)
        return (h,)


def made(name):
    """Builds the named model, with no weight left at a default that could hide a fault."""
    torch.manual_seed(0)
    module = globals()[name]().eval()
    with torch.no_grad():
        for key, tensor in module.state_dict().items():
            if tensor.is_floating_point() and key != "window":
                tensor += torch.rand_like(tensor) / 5
    return module


def gradients(module, inputs):
    """Returns each weight's gradient, for the sum of the float outputs' squares."""
    outputs = module(*map(torch.from_numpy, inputs))
    sum((y * y).sum() for y in outputs if y.is_floating_point()).backward()
    return {name: weight.grad.numpy() for name, weight in module.named_parameters()}
