"""The demo's example: it learns, it agrees with JAX, and it copes with any file."""

import os
import re
import subprocess
import sys

import pytest
from conftest import BUILT, ROOT, TIMEOUT

EXAMPLE = ROOT / "examples/language_model"
TEXT = "the quick brown fox jumps over the lazy dog, and then it naps in the café. " * 4

# The example's own `train`, on JAX's CPU backend, with a host that draws the same batches.
REFERENCE = """
import sys
import export, jax, numpy as np
from jax.experimental import io_callback

text = np.fromfile(sys.argv[1], np.uint8)
random = np.random.RandomState(5489)  # The generator and default seed of std::mt19937.

class Host:
    def recv(self, channel, shape, dtype):
        def draw():
            starts = random.randint(0, 2**32, shape[0], np.uint32)
            return text[(starts[:, None] + np.arange(shape[1])) % len(text)]
        return io_callback(draw, jax.ShapeDtypeStruct(shape, dtype), ordered=True)

    def send(self, channel, value):
        io_callback(print, None, value, ordered=True)

jax.block_until_ready(jax.jit(lambda steps: export.train(Host(), steps))(int(sys.argv[2])))
"""


def python(*arguments):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=EXAMPLE, env=env, text=True, timeout=TIMEOUT)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    python("export.py", folder)
    return folder


@pytest.fixture
def train(daemon, programs, tmp_path):
    def run(contents, steps, status=0):
        (tmp_path / "text").write_bytes(contents)
        command = [
            BUILT / "examples/language_model/language_model",
            programs,
            str(steps),
            tmp_path / "text",
        ]
        done = subprocess.run(
            command, env=daemon.env, capture_output=True, encoding="utf-8", timeout=TIMEOUT
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def losses(done):
    return [float(loss) for loss in re.findall(r"^  step .* loss (\S+)", done.stdout, re.MULTILINE)]


def generated(done):
    return done.stdout.partition("says stop:\n")[2]


def test_the_first_steps_match_jax(train, tmp_path):
    ours = losses(train(TEXT.encode(), steps=8))
    theirs = [float(line) for line in python("-c", REFERENCE, tmp_path / "text", 8).split()]
    assert len(ours) == 8
    assert ours == pytest.approx(theirs, abs=2e-3)


def test_the_loss_falls_and_the_model_writes_the_words_that_it_read(train):
    done = train(TEXT.encode(), steps=60)
    assert losses(done)[0] > 4 and losses(done)[-1] < 0.1
    words = generated(done).split()
    assert len(words) > 100 and "café." in words
    assert sum(word in TEXT.split() for word in words) > 0.9 * len(words)


@pytest.mark.parametrize("contents", [b"a", "日本語のテキスト".encode(), b"\x1b[2Jred\r\n"])
def test_any_text_gives_valid_printable_text_even_untrained(train, contents):
    text = generated(train(contents, steps=1))
    assert text.strip() and text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "no text"),
        (b" \n\t", "no text"),
        (b"\x7fELF\0\0", "not UTF-8"),
        ("hi".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_file_without_text_is_refused(train, contents, cause):
    assert cause in train(contents, steps=1, status=1).stderr
