"""How to make and call each of Keras's layers, losses and metrics."""

import keras
from keras import layers

# From "arguments to make it | arguments to call it" to the classes.
LAYERS = {
    "'tanh' | x": "Activation",
    " | x": """ELU LeakyReLU PReLU ReLU Softmax Identity Masking UnitNormalization
        RMSNormalization LayerNormalization BatchNormalization""",
    " | [seq, seq]": """AdditiveAttention Attention Add Average Concatenate Maximum Minimum
        Multiply Subtract""",
    "2 | [seq, seq]": "Dot",
    "2, 2, 1, dropout=0.3 | seq, seq, use_causal_mask=True": "GroupQueryAttention",
    "2, 2, dropout=0.3 | seq, seq, use_causal_mask=True": "MultiHeadAttention",
    "2, 2, dilation_rate=2, padding='causal' | seq": "Conv1D",
    "2, 2 | seq": "Conv1DTranspose SeparableConv1D",
    "2, 2 | image": "Conv2D Conv2DTranspose SeparableConv2D",
    "2, 2 | volume": "Conv3D Conv3DTranspose",
    "2 | seq": """DepthwiseConv1D Dense TernaryDense AdaptiveAveragePooling1D AdaptiveMaxPooling1D
        AveragePooling1D MaxPooling1D UpSampling1D ZeroPadding1D Cropping1D GroupNormalization""",
    "2 | image": """DepthwiseConv2D AdaptiveAveragePooling2D AdaptiveMaxPooling2D AveragePooling2D
        MaxPooling2D UpSampling2D ZeroPadding2D Cropping2D""",
    "2 | volume": """AdaptiveAveragePooling3D AdaptiveMaxPooling3D AveragePooling3D MaxPooling3D
        UpSampling3D ZeroPadding3D""",
    "1 | volume": "Cropping3D",
    "'abc,cd->abd', (None, 2), bias_axes='d' | seq": "EinsumDense",
    "4, 3, mask_zero=True | n": "Embedding ReversibleEmbedding",
    "ops.tanh | x": "Lambda",
    "layers.Dense(2) | seq": "SpectralNormalization TimeDistributed",
    " | seq": "GlobalAveragePooling1D GlobalMaxPooling1D Flatten",
    " | image": "GlobalAveragePooling2D GlobalMaxPooling2D",
    " | volume": "GlobalAveragePooling3D GlobalMaxPooling3D",
    "4 | n": "CategoryEncoding",
    "[0.3, 0.6] | x": "Discretization",
    "5 | (label, length)": "HashedCrossing",
    "5 | words": "Hashing",
    "vocabulary=[1, 2], output_mode='multi_hot' | n": "IntegerLookup",
    "vocabulary=['a', 'bb'] | words": "StringLookup",
    "vocabulary=['a', 'c'] | words[:, 0]": "TextVectorization",
    "mean=1.0, variance=2.0 | x": "Normalization",
    "2.0 | x": "Rescaling",
    "[layers.Rescaling(2.0)] | x": "Pipeline",
    "8, 4, num_mel_bins=3 | wave": "MelSpectrogram",
    "'log', 8, 4 | wave[..., None]": "STFTSpectrogram",
    "0.1, 0.1 | x": "ActivityRegularization",
    "0.3 | seq": "AlphaDropout Dropout GaussianDropout GaussianNoise SpatialDropout1D",
    "0.3 | image": "SpatialDropout2D",
    "0.3 | volume": "SpatialDropout3D",
    "(2, 1) | seq": "Permute",
    "2 | x": "RepeatVector",
    "(-1, 2) | seq": "Reshape",
    "3, return_sequences=True | seq, mask=seq[..., 0] > 0.3": "GRU LSTM SimpleRNN",
    "layers.LSTM(2) | seq": "Bidirectional",
    "layers.StackedRNNCells([layers.GRUCell(2), layers.LSTMCell(2)]) | seq": "RNN",
    "4 | x, [y]": "GRUCell SimpleRNNCell",
    "4 | x, [y, y]": "LSTMCell",
    "[layers.GRUCell(4)] | x, [[y]]": "StackedRNNCells",
    "2, 2 | image ": "ConvLSTM1D",
    "2, 2 | volume ": "ConvLSTM2D",
    "2, 2 | volume[..., None]": "ConvLSTM3D",
    "num_chains=1, chain_depth=1, all_ops=False | image * 255": "AugMix",
    "num_ops=1 | image * 255": "RandAugment",
    " | image * 255": """AutoContrast Equalization RandomColorJitter RandomFlip
        RandomErasing RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective
        Solarization ContrastLimitedAdaptiveHistogramEqualization""",
    "0.3 | image * 255": """RandomBrightness RandomColorDegeneration RandomContrast RandomHue
        RandomRotation RandomSaturation RandomSharpness RandomZoom""",
    "4 | image * 255": "RandomPosterization",
    "0.2, 0.3 | image": "RandomShear RandomTranslation",
    "4, 4 | image": "CenterCrop RandomCrop Resizing",
    "7, bounding_box_format='xyxy' | "
    "{'images': image, 'bounding_boxes': {'boxes': boxes, 'labels': seq[:, :5, 0]}}": (
        "MaxNumBoundingBoxes"
    ),
    " | image ": "CutMix MixUp Mosaic",
}
MIXING_LAYERS = {"CutMix", "MixUp", "Mosaic"}
# The last one needs to know the number of rows.
NO_LAYERS = """TFSMLayer InputLayer Wrapper Layer FlaxLayer JaxLayer TorchModuleWrapper
    RandomElasticTransform"""

# The rest take `y, x`.
LOSSES = {
    " | k[:, :2], seq": "CTC",
    " | label, x": """SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy Circle
        CategoricalGeneralizedCrossEntropy""",
}
MIXING_LOSSES = {"Circle"}

# The rest take `b, x`.
METRICS = {
    " | label, x": "SparseCategoricalAccuracy SparseCategoricalCrossentropy",
    "2 | label, x": "SparseTopKCategoricalAccuracy",
    "2 | y, x": "TopKCategoricalAccuracy",
    "0.5 | b, x": """PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity
        SpecificityAtSensitivity""",
    "4, [0, 1] | label, length - 1": "IoU",
    "4 | label, length - 1": "MeanIoU",
    "4, [0, 1] | y, x": "OneHotIoU",
    "4 | y, x": "OneHotMeanIoU",
    " | ops.cast(keep, 'int32'), v": "BinaryIoU",
    " | x": "Mean Sum",
    "lambda a, b: a * b | y, x": "MeanMetricWrapper",
}


def _specifications(module, base, table, usual, left_out):
    given = {name: text for text, names in table.items() for name in names.split()}
    classes = {c for c in vars(module).values() if isinstance(c, type) and issubclass(c, base)}
    for cls in sorted(classes, key=lambda cls: cls.__name__):
        names = [name for name, value in vars(module).items() if value is cls]
        if not set(names) & set(left_out.split()):
            name = next((name for name in names if name in given), names[0])
            yield name, *(part.strip() for part in given.get(name, usual).split("|"))


def layer_cases():
    """A layer that the table does not name must take `x`, so a new one cannot be forgotten."""
    return list(_specifications(layers, keras.Layer, LAYERS, " | x", NO_LAYERS))


def loss_cases():
    return list(_specifications(keras.losses, keras.Loss, LOSSES, " | y, x", "Loss"))


def metric_cases():
    usual = " | ops.cast(b, 'float32'), x"
    return list(_specifications(keras.metrics, keras.Metric, METRICS, usual, "Metric"))


def made(module, group, more=""):
    """The objects by name, and a call of each."""
    known = {"layers": keras.layers, "ops": keras.ops, "module": module}
    objects = {name: eval(f"module.{name}({arguments})", known) for name, arguments, _ in group}
    return objects, {name: f"{name}({call}{more})" for name, _, call in group}
