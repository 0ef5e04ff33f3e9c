"""The problems of the tuning benchmark."""

from functools import partial

from . import exact, fits, networks

DEVELOPMENT = {
    "deep classifier": networks.deep_classifier,
    "autoencoder": networks.autoencoder,
    "raw regressor": networks.raw_regressor,
    "word vectors": networks.word_vectors,
    "GRU": networks.gated_recurrent,
    "weights of 1e4": partial(fits.least_squares, 1e4, 1, 20, 10, "f8"),
    "weights of 1e-4": partial(fits.least_squares, 1e-4, 2, 8, 2, "f8"),
    "raw softmax": fits.raw_softmax,
    "Poisson": fits.poisson,
    "hinge": fits.hinge,
    "decay curve": exact.decay_curve,
    "deconvolution": exact.deconvolution,
    "valley": exact.valley,
    "Wood": exact.wood,
}
"""These were in view while YellowFin's rate was designed."""

HELD_OUT = {
    "wide classifier": networks.wide_classifier,
    "convolutional": networks.convolutional,
    "LSTM": networks.long_short_term,
    "residual": networks.residual,
    "variational autoencoder": networks.variational_autoencoder,
    "transformer": networks.transformer,
    "image fit": networks.image_fit,
    "weights of 1e6": partial(fits.least_squares, 1e6, 6, 50, 30, "f4"),
    "weights of 1e-6": partial(fits.least_squares, 1e-6, 7, 30, 5, "f4"),
    "median regression": fits.median_regression,
    "rare features": fits.rare_features,
    "Gaussian mixture": fits.gaussian_mixture,
    "tensor completion": fits.tensor_completion,
    "Powell": exact.powell,
    "map": exact.map_from_distances,
    "membrane": exact.membrane,
}
"""These only confirmed it."""
