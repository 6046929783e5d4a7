"""The examples run, learn from tiny generated data, and say what is wrong with a bad file."""

import gzip
import json
import re
import struct

import numpy as np
import pytest

from launch import ROOT, STAGED_PACKAGE, run_program, run_python

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def idx(values):
    return struct.pack(f">2xBB{values.ndim}I", 8, values.ndim, *values.shape) + values.tobytes()


@pytest.fixture
def images_folder(tmp_path):
    """Noisy images whose class is the row that is lit. The test set is gzipped."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 1281), ("t10k", 101)):
        labels = rng.integers(0, 4, count, np.uint8)
        images = rng.integers(0, 60, (count, 16, 18), np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            if split == "train":
                (tmp_path / f"{split}-{name}-ubyte").write_bytes(idx(values))
            else:
                (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(idx(values)))
    return tmp_path


@pytest.mark.parametrize(
    ("program", "output"),
    [
        ("example-allreduce", "3 ranks: weights average 1, bias 2\n"),
        ("example-allreduce-c", "3 ranks: sums 3 and 3, 4 rows gathered\n"),
    ],
)
def test_the_compiled_examples(program, output):
    assert run_program(3, STAGED_PACKAGE.parent / "bin" / program).stdout == output


def train(script, report, *arguments):
    job = run_python(2, EXAMPLES / script, "--json", report, *arguments, timeout=300)
    return job, json.loads(report.read_text())


def test_the_cnn_learns_and_sends_less_when_compressed(images_folder):
    options = (images_folder / "report.json", "--data", images_folder, "--epochs", 4)
    job, dense = train("train_cnn.py", *options)
    _, sparse = train("train_cnn.py", *options, "--compression", "topk:0.01")
    assert f"epoch 4: loss {dense[3]['loss']:.4g}, accuracy" in job.stdout
    assert dense[3]["accuracy"] > 0.9
    assert sparse[3]["accuracy"] > 0.9
    assert 0 < sparse[3]["bytes_sent"] < dense[3]["bytes_sent"] / 10


def test_the_cnn_learns_through_the_store(images_folder):
    options = ("--data", images_folder, "--epochs", 6, "--mode", "store", "--compression", "fp16")
    _, epochs = train("train_cnn.py", images_folder / "report.json", *options)
    assert epochs[-1]["accuracy"] > 0.9


def test_words_that_are_used_alike_get_similar_vectors(tmp_path):
    rng = np.random.default_rng(0)
    patterns = [("we eat", "pears", "figs", "for lunch"), ("they drive", "cars", "vans", "to work")]
    lines = (
        f"{patterns[i][0]} {patterns[i][j]} {patterns[i][3]} ."
        for i, j in rng.integers((0, 1), (2, 3), (3000, 2))
    )
    (tmp_path / "text.txt").write_text("\n".join(lines))
    options = ("--text", tmp_path / "text.txt", "--near", "pears", "vans", "--output")
    job, _ = train("train_word_vectors.py", tmp_path / "report.json", *options, tmp_path / "out")
    assert "pears: figs " in job.stdout
    assert "vans: cars " in job.stdout
    assert (tmp_path / "out").read_text().startswith("14 64\n")


def test_the_text_classifier_is_scored_without_gradwire(tmp_path):
    model = tmp_path / "model.pt"
    _, epochs = train(
        "train_text_classifier.py", tmp_path / "report.json", "--epochs", 2, "--output", model
    )
    assert epochs[1]["thousands_of_rows"] > epochs[0]["thousands_of_rows"] > 10
    (tmp_path / "gradwire.py").write_text("raise ImportError")
    job = run_python(None, EXAMPLES / "classify_text.py", model, env={"PYTHONPATH": tmp_path})
    accuracy, guessing = map(float, re.findall(r"([\d.]+)%", job.stdout))
    assert accuracy > guessing + 20


def test_the_sparse_regression_converges():
    job = run_program(3, STAGED_PACKAGE.parent / "bin" / "example-sparse-regression")
    errors = [float(line.split()[-3].rstrip(",")) for line in job.stdout.splitlines()]
    assert errors[-1] < errors[0] / 20


def test_the_language_model_learns_a_repetitive_text(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Über den Wolken, 雲の上, muss die Freiheit wohl grenzenlos sein.\n" * 700)
    options = ("--text", text, "--width", 32, "--epochs", 8, "--compression", "fp16")
    job, epochs = train("train_lstm.py", tmp_path / "report.json", *options)
    assert "10500 words, a vocabulary of 15" in job.stdout
    assert epochs[-1]["perplexity"] < epochs[0]["perplexity"] / 3
    assert epochs[-1]["bytes_sent"] > 0


@pytest.mark.parametrize("recipe", [(), ("--compression", "int2", "--local-steps", 3)])
def test_the_gpt_learns_a_repetitive_text(tmp_path, recipe):
    (text := tmp_path / "text.txt").write_text("Über den Wolken, 雲の上, ist es still.\n" * 99)
    job, reports = train(
        "train_gpt.py", tmp_path / "report.json", "--text", text, "--steps", 45, *recipe
    )
    assert f"step 45: loss {reports[-1]['loss']:.4g}, held out loss" in job.stdout
    assert reports[-1]["held_out_loss"] < reports[0]["held_out_loss"] / 3
    assert reports[-1]["bytes_sent"] > 0


def test_a_pretrained_model_is_fine_tuned_and_saved(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    (text := tmp_path / "text.txt").write_text("Über den Wolken, 雲の上, ist es still.\n" * 99)
    options = ("--text", text, "--model", tmp_path / "tiny", "--output", tmp_path / "tuned")
    _, (before, after) = train(
        "finetune.py", tmp_path / "report.json", *options, "--steps", 30, "--compression", "int4"
    )
    assert after["held_out_loss"] < before["held_out_loss"] - 0.05 and after["bytes_sent"] > 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_embd == 32


def test_a_text_too_short_for_the_gpt_is_refused():
    import train_gpt

    with pytest.raises(train_gpt.DataError, match=r"has 5 bytes.* at least 1300"):
        train_gpt.split("short")


def test_bad_data_ends_an_example_with_a_message_and_no_traceback(tmp_path):
    job = run_python(None, EXAMPLES / "train_cnn.py", "--data", tmp_path, check=False)
    assert job.returncode == 1
    assert job.stderr.startswith(f"error: {tmp_path} has neither train-images-idx3-ubyte nor")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train-images-idx3-ubyte", lambda content: content[:-1], "truncated"),
        ("train-images-idx3-ubyte", lambda _: b"<html>Not Found</html>", "not an IDX file"),
        ("train-labels-idx1-ubyte", lambda _: b"", "not an IDX file"),
        ("train-labels-idx1-ubyte", lambda _: idx(np.zeros(5, np.uint8)), "holds 5 labels"),
        ("t10k-images-idx3-ubyte.gz", lambda content: content[:-20], "cannot read"),
        ("t10k-images-idx3-ubyte.gz", lambda _: idx(np.ones((101, 9, 9), np.uint8)), "pixels"),
    ],
)
def test_a_damaged_image_file_is_explained(images_folder, name, damage, message):
    import mnist

    path = images_folder / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(mnist.DataError, match=message):
        mnist.load(images_folder)


def test_the_file_names_of_other_mirrors_are_found(images_folder):
    import mnist

    (images_folder / "train-images-idx3-ubyte").rename(images_folder / "train-images.idx3-ubyte")
    labels = images_folder / "t10k-labels-idx1-ubyte.gz"
    labels.rename(images_folder / "emnist-digits-test-labels-idx1-ubyte.gz")
    train_set, test_set = mnist.load(images_folder)
    assert (train_set.images.shape, test_set.labels.shape) == ((1281, 16, 18), (101,))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_gives_the_same_words_however_it_was_saved(tmp_path, encoding):
    import corpus

    text = "Cafe\u0301\u00a0DON\u2019T _\bs_\btop,\r\nहिन्दी 東京"
    (tmp_path / "text").write_bytes(text.encode(encoding))
    words = ["café", "don", "'t", "stop", ",", "हिन्दी", "東", "京"]
    assert corpus.read_words([tmp_path / "text"]) == words
    assert corpus.read_text([tmp_path / "text"]) == text.replace("e\u0301", "é").replace("\r", "")


@pytest.mark.parametrize(
    ("encoding", "place"), [("latin-1", "2, byte 0xe9"), ("utf-16", "1, byte 0xff")]
)
def test_text_in_another_encoding_is_refused_with_its_line(tmp_path, encoding, place):
    import corpus

    (tmp_path / "text").write_bytes("one\ncafé".encode(encoding))
    with pytest.raises(corpus.DataError, match=f"not UTF-8 text .line {place}"):
        corpus.read_words([tmp_path / "text"])


def test_finished_runs_are_tabulated_and_plotted_without_training_again(tmp_path):
    for codec, accuracy, sent in (("none", 0.9, 5e8), ("topk-0.01", 0.875, 1e7)):
        epochs = [{"accuracy": 0.5, "bytes_sent": sent}, {"accuracy": accuracy, "bytes_sent": sent}]
        (tmp_path / f"{codec}.2-ranks.json").write_text(json.dumps(epochs))
    options = ("--epochs", 2, "--results", tmp_path, "--plot", tmp_path / "plot.svg")
    job = run_python(None, EXAMPLES / "compare_codecs.py", "none", "topk:0.01", *options)
    assert "| `topk:0.01` | 87.5% | 20.0 MB | 50.0x less |" in job.stdout
    assert "topk:0.01" in (tmp_path / "plot.svg").read_text()
