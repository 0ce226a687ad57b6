"""Trains an encoder and an attention decoder to pronounce English words from their spelling.

It then decodes new words, greedily and by beam search. On a CPU, every loop is on the kernel.
"""

import argparse
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pronunciations
from jax import Array
from pronunciations import END, LETTERS, MOST_PHONEMES, PHONEMES, Split
from tqdm import trange

import nnjax

EMBEDDING, UNITS, BATCH, BEAMS = 32, 128, 128, 4

Model = dict[str, Any]


class Memory(NamedTuple):
    """The encoder's output for one word, which the decoder attends to."""

    values: Array  # [letters, UNITS]
    is_letter: Array  # [letters], False for padding


class Decoder(NamedTuple):
    """The decoder's state."""

    h: Array
    context: Array  # the previous step's attention-weighted average of the memory


def init_model(key: Array) -> Model:
    keys, matrix = iter(jax.random.split(key, 7)), jax.nn.initializers.lecun_normal()
    return {
        "letters": jax.random.normal(next(keys), (len(LETTERS), EMBEDDING)),
        "phonemes": jax.random.normal(next(keys), (len(PHONEMES), EMBEDDING)),
        "fw": nnjax.init_gru(next(keys), EMBEDDING, UNITS // 2),
        "bw": nnjax.init_gru(next(keys), EMBEDDING, UNITS // 2),
        "decoder": nnjax.init_gru(next(keys), EMBEDDING + UNITS, UNITS),
        "hidden": matrix(next(keys), (2 * UNITS, UNITS)),
        "head": matrix(next(keys), (UNITS, len(PHONEMES))),
    }


def encode(model: Model, letters: Array) -> tuple[Memory, Decoder]:
    """Encodes one word. Returns its memory, and the decoder's initial state."""
    is_letter, x = letters != END, model["letters"][letters]
    values, last = nnjax.bidirectional(model["fw"], model["bw"], x, mask=is_letter)
    return Memory(values, is_letter), Decoder(jnp.concatenate(last), jnp.zeros(UNITS))


def predict(model: Model, memory: Memory, phoneme: Array, state: Decoder) -> tuple[Array, Decoder]:
    """Runs one step of the decoder.

    Returns the log probability of each phoneme that may follow `phoneme`, and the next state.
    """
    x = jnp.concatenate([model["phonemes"][phoneme], state.context])
    h, _ = nnjax.gru_cell(model["decoder"], x, state.h)
    context = jax.nn.softmax(memory.values @ h, where=memory.is_letter) @ memory.values
    hidden = jnp.tanh(jnp.concatenate([h, context]) @ model["hidden"])
    return jax.nn.log_softmax(hidden @ model["head"]), Decoder(h, context)


def word_loss(model: Model, letters: Array, phonemes: Array) -> Array:
    """Returns the negative log-likelihood of one word's pronunciation, with teacher forcing.

    At each step the decoder is fed the correct previous phoneme. The first step gets END, which the
    roll brings to the front from the padding.
    """
    memory, state = encode(model, letters)
    cell, count = functools.partial(predict, model, memory), (phonemes != END).sum() + 1
    scores, _ = nnjax.scan(cell, jnp.roll(phonemes, 1), state, lengths=count)
    return -jnp.take_along_axis(scores, phonemes[:, None], 1).sum()


class Greedy(NamedTuple):
    phoneme: Array
    decoder: Decoder
    done: Array


def greedy(model: Model, letters: Array) -> Array:
    """Decodes one word by taking the likeliest phoneme at each step.

    `until` stops the loop after END. The outputs of the remaining steps are zero, which is END too.
    """
    memory, decoder = encode(model, letters)

    def cell(_: None, state: Greedy) -> tuple[Array, Greedy]:
        scores, decoder = predict(model, memory, state.phoneme, state.decoder)
        best = scores.argmax()
        return best, Greedy(best, decoder, best == END)

    first = Greedy(jnp.int32(END), decoder, jnp.bool_(False))
    return nnjax.scan(cell, None, first, length=MOST_PHONEMES, until=lambda state: state.done)[0]


class Beams(NamedTuple):
    """The state of a beam search. All but `count` have a leading axis of beams, best first."""

    count: Array  # of the steps taken
    phonemes: Array  # [BEAMS, MOST_PHONEMES]
    decoder: Decoder
    scores: Array
    done: Array


def beam_search(model: Model, letters: Array) -> Array:
    """Decodes one word by keeping the `BEAMS` likeliest prefixes. Returns the best one.

    A score can only fall as its prefix grows, so the search ends once the best beam is done.
    """
    memory, decoder = encode(model, letters)
    predict_each = jax.vmap(functools.partial(predict, model, memory))
    # A finished beam can only be extended by END, which leaves its score unchanged.
    only_end = jnp.where(jnp.arange(len(PHONEMES)) == END, 0, -jnp.inf)

    def cell(_: None, beams: Beams) -> tuple[None, Beams]:
        gains, decoder = predict_each(beams.phonemes[:, beams.count - 1], beams.decoder)
        totals = beams.scores[:, None] + jnp.where(beams.done[:, None], only_end, gains)
        scores, best = nnjax.top_k(totals.ravel(), BEAMS)
        parent, phoneme = jnp.divmod(best, len(PHONEMES))
        phonemes, decoder = jax.tree.map(lambda a: a[parent], (beams.phonemes, decoder))
        phonemes = phonemes.at[:, beams.count].set(phoneme)
        return None, Beams(beams.count + 1, phonemes, decoder, scores, phoneme == END)

    first = Beams(
        count=jnp.int32(0),
        phonemes=jnp.full((BEAMS, MOST_PHONEMES), END),
        decoder=jax.tree.map(lambda a: jnp.tile(a, (BEAMS, 1)), decoder),
        # The beams start out identical, so only the first may be extended.
        scores=jnp.full(BEAMS, -jnp.inf).at[0].set(0),
        done=jnp.zeros(BEAMS, bool),
    )
    _, last = nnjax.scan(cell, None, first, length=MOST_PHONEMES, until=lambda beams: beams.done[0])
    return last.phonemes[0]


def train(model: Model, split: Split, steps: int) -> Model:
    rate = optax.cosine_onecycle_schedule(steps, 1e-2, pct_start=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(rate))

    def loss(model: Model, batch: Split) -> Array:
        return jax.vmap(functools.partial(word_loss, model))(*batch).mean()

    @jax.jit
    def step(model: Model, optimizer_state: Any, batch: Split) -> tuple[Model, Any, Array]:
        value, gradient = jax.value_and_grad(loss)(model, batch)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(model, updates), optimizer_state, value

    optimizer_state, progress = optimizer.init(model), trange(steps, desc="training", mininterval=1)
    for i in progress:
        rows = np.arange(i * BATCH, (i + 1) * BATCH) % len(split.letters)
        batch = Split(split.letters[rows], split.phonemes[rows])
        model, optimizer_state, value = step(model, optimizer_state, batch)
        progress.set_postfix(loss=f"{value:.2f}", refresh=False)
    return model


def evaluate(name: str, decode: Any, model: Model, split: Split) -> np.ndarray:
    """Decodes the split, and prints the share of words that are entirely right, and the speed.

    Returns the decoded phonemes.
    """
    run = jax.jit(jax.vmap(decode, (None, 0))).lower(model, split.letters).compile()
    start = time.perf_counter()
    found = np.asarray(run(model, split.letters))
    speed = len(found) / (time.perf_counter() - start)
    print(f"{name:12}{(found == split.phonemes).all(1).mean():12.1%}{speed:16,.0f}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2500, help=f"of {BATCH} words each")
    steps = parser.parse_args().steps
    training, test = pronunciations.load()
    print(f"{len(training.letters):,} words to train on, and {len(test.letters):,} to test")
    # "kernel" raises if a loop cannot run on the kernel. On a GPU, one with `until` cannot.
    with nnjax.implementation("kernel" if jax.default_backend() == "cpu" else "auto"):
        model = train(jax.jit(init_model)(jax.random.key(0)), training, steps)
        print(f"\n{'search':12}{'words right':>12}{'words a second':>16}")
        evaluate("greedy", greedy, model, test)
        found = evaluate(f"{BEAMS} beams", beam_search, model, test)

    print(f"\n{'word':14}{'beam search':32}dictionary")
    for letters, *both in zip(test.letters[:6], found, test.phonemes, strict=False):
        ours, theirs = map(pronunciations.spoken, both)
        print(f"{pronunciations.spelled(letters):14}{ours:32}{theirs}")


if __name__ == "__main__":
    main()
