"""`fit` on all GPUs of one machine, on the TensorFlow backend. Without GPUs, on two logical CPUs.

python tf_mirrored.py index.pkl
"""

import job
import tensorflow as tf

options = job.arguments(__doc__).parse_args()
devices = None
if not tf.config.list_physical_devices("GPU"):
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    devices = ["CPU:0", "CPU:1"]

seq = job.make_sequence(options)
with tf.distribute.MirroredStrategy(devices).scope():
    model = job.make_model(len(seq.class_names))
model.fit(seq, epochs=options.epochs, shuffle=False, verbose=2)
model.save_weights(options.out)
