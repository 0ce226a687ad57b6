"""Three public streaming models as ONNX files, and the frames that each takes from a recording.

They are Silero VAD, the GTCRN denoiser, and the first stage of the DTLN denoiser.
"""

import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Stream(NamedTuple):
    """How to feed one of the models."""

    frames: Callable[[np.ndarray], np.ndarray]  # makes the model's inputs from samples at 16 kHz
    state: dict[str, str]  # for each input of the state, the output that feeds it
    constants: dict[str, int]  # inputs that never change


def samples_of(path: Path) -> np.ndarray:
    """Reads the first channel of a 16-bit WAV file, and downsamples it to 16 kHz.

    The file's rate must be a multiple of 16 kHz.
    """
    with wave.open(str(path)) as file:
        codes = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        factor = file.getframerate() // 16000
        channel = codes[:: file.getnchannels()] / np.float32(2**15)
    return channel[: len(channel) // factor * factor].reshape(-1, factor).mean(1)


def _chunks(samples: np.ndarray) -> np.ndarray:
    """Returns Silero's frames: 512 new samples, each preceded by the 64 before them."""
    return sliding_window_view(np.pad(samples, (64, 0)), 576)[::512, None].copy()


def _spectra(samples: np.ndarray) -> np.ndarray:
    window = np.sqrt(np.hanning(513)[:-1])
    spectra = np.fft.rfft(sliding_window_view(samples, 512)[::256] * window)
    return np.stack([spectra.real, spectra.imag], -1)[:, None, :, None].astype(np.float32)


def _magnitudes(samples: np.ndarray) -> np.ndarray:
    spectra = np.fft.rfft(sliding_window_view(samples, 512)[::128])
    return np.abs(spectra)[:, None, None].astype(np.float32)


STREAMS = {
    "silero_vad": Stream(_chunks, {"state": "stateN"}, {"sr": 16000}),
    "gtcrn_stream": Stream(
        _spectra, {f"{n}_cache": f"{n}_cache_out" for n in ("conv", "tra", "inter")}, {}
    ),
    "dtln_stage1": Stream(_magnitudes, {"input_3": "tf_op_layer_stack_2"}, {}),
}


class InRuntime:
    """Runs a model frame by frame in ONNX Runtime, and feeds its state back."""

    def __init__(self, path: Path, threads: int) -> None:
        import onnxruntime

        settings, self._stream = onnxruntime.SessionOptions(), STREAMS[path.stem]
        settings.intra_op_num_threads = threads
        # Let its threads spin only during a call, and not while a peer is being timed.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(str(path), settings)
        first, *others = self._session.get_inputs()
        self._input = first.name
        self._outputs = [self._session.get_outputs()[0].name, *self._stream.state.values()]
        self._start = {name: np.array(value) for name, value in self._stream.constants.items()}
        for info in others:
            if info.name in self._stream.state:
                shape = [size if isinstance(size, int) else 1 for size in info.shape]
                self._start[info.name] = np.zeros(shape, np.float32)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        feed, outputs = dict(self._start), []
        for frame in frames:
            feed[self._input] = frame
            y, *state = self._session.run(self._outputs, feed)
            feed.update(zip(self._stream.state, state, strict=True))
            outputs.append(y)
        return np.stack(outputs)
