"""Keras's applications and recurrent layers, on its JAX backend."""

from functools import partial

from frameworks import from_keras, from_keras_layers
from inputs import CLASSES, HEAD_WIDTH, HEADS, KV_HEADS
from keras import applications, layers

# The public names of these two have fixed depths.
from keras.src.applications.convnext import ConvNeXt
from keras.src.applications.densenet import DenseNet


def _classifier(kind, example, **settings):
    settings |= {"weights": None, "classes": CLASSES, "classifier_activation": None}
    return from_keras(lambda: kind(input_shape=example[0].shape[1:], **settings))


convnext = partial(
    _classifier,
    ConvNeXt,
    depths=[1, 1, 2, 1],
    projection_dims=[8, 12, 16, 20],
    include_preprocessing=False,
)
densenet = partial(_classifier, DenseNet, blocks=[1, 2, 1, 1])


def mobilenet_v2(example):
    def make(**settings):
        model = applications.MobileNetV2(alpha=0.25, **settings)
        # Over 52 norms, its own epsilon of 1e-3 moves the output as far as a wrong port might.
        for layer in model.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.epsilon = 1e-5
        return model

    return _classifier(make, example)


def vgg16(example):
    return from_keras(lambda: applications.VGG16(include_top=False, weights=None))


def stacked_lstm(example):
    def connect(x):
        return layers.LSTM(4, return_sequences=True)(layers.LSTM(6, return_sequences=True)(x))

    return from_keras_layers(connect, example)


def bidirectional_lstm(example):
    return from_keras_layers(
        lambda x: layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x), example
    )


def conv_lstm(example):
    return from_keras_layers(
        lambda x: layers.ConvLSTM2D(4, 3, padding="same", return_sequences=True)(x), example
    )


def gru(example):
    return from_keras_layers(lambda x: layers.GRU(4, return_sequences=True)(x), example)


def early_reset_gru(example):
    return from_keras_layers(
        lambda x: layers.GRU(4, return_sequences=True, reset_after=False)(x), example
    )


def cross_attention(example):
    return from_keras_layers(
        lambda x, memory: layers.MultiHeadAttention(HEADS, HEAD_WIDTH)(x, memory), example
    )


def grouped_attention(example):
    return from_keras_layers(
        lambda x, memory: layers.GroupQueryAttention(HEAD_WIDTH, HEADS, KV_HEADS)(x, memory),
        example,
    )
