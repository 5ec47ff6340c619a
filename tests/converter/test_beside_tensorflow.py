"""SavedModels, verified against TensorFlow where that is installed."""

import pytest

from support.command import invoke

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.slow


def spectrum(x):
    return tf.signal.fft(tf.complex(x, x[::-1]))


def combined(x, sets):
    boxes = tf.reshape(tf.abs(x[:, :, : 4 * sets]) / 2, [2, 6, sets, 4])
    return tf.image.combined_non_max_suppression(boxes, x[:, :, 6:], 3, 7, 0.2, 0.1)


def pooled(x, has_batch):
    x = tf.reshape(x, [2, 4, 4, 3])
    return tf.nn.max_pool_with_argmax(x, 3, 2, "SAME", include_batch_in_index=has_batch)


FUNCTIONS = {
    "ifft": lambda x: tf.math.real(tf.signal.ifft(spectrum(x) * tf.math.conj(spectrum(x * x)))),
    "angle": lambda x: tf.math.angle(tf.transpose(tf.signal.fft2d(spectrum(x)))),
    "irfft": lambda x: tf.signal.irfft(tf.signal.rfft(x, [12]), [10]),
    "irfft2d": lambda x: tf.signal.irfft2d(tf.signal.rfft2d(x)),
    "shared boxes": lambda x: combined(x, 1),
    "boxes by class": lambda x: combined(x, 2),
    "soft": lambda x: tf.image.non_max_suppression_with_scores(
        tf.reshape(x[0], [12, 4]), tf.reshape(tf.abs(x[1, :, :2]), [-1]), 12, 0.1, 0.3, 0.05
    ),
    "argmax": lambda x: pooled(x, False),
    "argmax in the batch": lambda x: pooled(x, True),
}


def converts(folder):
    done = invoke("convert", folder, "-o", folder / "net.ms")
    assert "verified against TensorFlow" in done.out, done.err


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, tmp_path):
    module = tf.Module()
    module.run = tf.function(FUNCTIONS[name], input_signature=[tf.TensorSpec([2, 6, 8], name="x")])
    tf.saved_model.save(module, tmp_path)
    converts(tmp_path)


@pytest.mark.parametrize("layer", ["GRU", "LSTM"])
def test_a_keras_model_with_a_loop(layer, tmp_path):
    model = tf.keras.Sequential([tf.keras.Input((5, 3), 2), getattr(tf.keras.layers, layer)(4)])
    model.export(tmp_path, verbose=False)
    converts(tmp_path)
