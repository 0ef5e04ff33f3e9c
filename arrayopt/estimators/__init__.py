"""scikit-learn estimators that train with any arrayopt policy. They need the sklearn extra."""

from ._mlp import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
