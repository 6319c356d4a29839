"""Real TensorFlow strategies, as TFJobs. `TEST_TENSORFLOW_IMAGE` has the kernel's TensorFlow."""

import os

import nbformat
import pytest

from tests.manual.test_notebooks import NOTEBOOKS, accuracy, needs
from tests.support.backends import configure

IMAGE = os.environ.get("TEST_TENSORFLOW_IMAGE")
pytestmark = [
    *needs("tensorflow"),
    pytest.mark.thorough,
    pytest.mark.backends("kubernetes"),
    pytest.mark.skipif(not IMAGE, reason="TEST_TENSORFLOW_IMAGE is not set"),
]
MIRRORED = """%%train --workers 2 --out model
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = tf.keras.Sequential([tf.keras.Input([64]), tf.keras.layers.Dense(10)])
    optimizer = tf.keras.optimizers.SGD(1.0)
shard = slice(this_job.rank, 1500, 2)
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels[shard], model(images[shard]))) / 2
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
train = tf.function(lambda: strategy.run(step))
for _ in range(200): train()
"""


@pytest.mark.parametrize("strategy", ["parameter servers", "mirrored"])
def test_model_trains_as_a_tfjob_and_comes_back(strategy):
    configure(kind="tfjob", image=IMAGE)
    notebook = nbformat.read(NOTEBOOKS / "tensorflow_parameter_servers.ipynb", 4)
    if strategy == "mirrored":
        next(cell for cell in notebook.cells if cell.source.startswith("%%train")).source = MIRRORED
    nbformat.write(notebook, "tfjob.ipynb")
    assert accuracy("tfjob.ipynb") > 80
