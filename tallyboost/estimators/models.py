"""The classifiers, regressors and ranker, for boosted trees and linear models."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from tallyboost.core import Model
from tallyboost.estimators import inputs
from tallyboost.estimators.base import Estimator, EvalSet, translate_errors
from tallyboost.estimators.inputs import SPARSE_COLUMN_NAMES
from tallyboost.exceptions import TallyboostError
from tallyboost.metrics.registry import resolve_metrics
from tallyboost.params.definitions import PARAM_SPECS

CLASSIFIER_PREFIXES = ("binary:", "multi:")  # of objective names


class BaseClassifier(ClassifierMixin, Estimator):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on `X` against `y`, weighted by `sample_weight`."""
        y, predicted, weights = map(inputs.materialize_values, (y, self.predict(X), sample_weight))
        return accuracy_score(y, predicted, sample_weight=weights)

    def _resolve_objective(self, y: Any, init_model: Model | None) -> Any:
        if not inputs.is_dask_collection(y):
            check_classification_targets(y)
        self.classes_ = inputs.find_unique_values(y)
        if self.num_class and set(self.classes_) <= set(range(self.num_class)):
            self.classes_ = np.arange(self.num_class).astype(self.classes_.dtype)
        if init_model and init_model.classes and len(self.classes_) < len(init_model.classes):
            self.classes_ = np.sort(init_model.classes)  # it has a margin for each of these
        if len(self.classes_) < 2:
            raise TallyboostError("A classifier requires two classes, but y has only one class.")
        if self.classes_.dtype.kind == "f" and (self.classes_ % 1).any():
            raise TallyboostError("A classifier requires discrete labels, but y is continuous.")
        objective = self._get_requested_objective(init_model)
        if objective and not str(objective).startswith(CLASSIFIER_PREFIXES):
            raise TallyboostError(f"objective must start with binary: or multi:, not {objective}.")
        is_multiclass = len(self.classes_) > 2 or self.num_class
        return objective or ("multi:softprob" if is_multiclass else "binary:logistic")

    def _finish_fit(self) -> None:
        """Drop the classes whose rows all have weight 0, which the model omits."""
        if len(classes := self.model_.classes or ()) < len(self.classes_):
            self.classes_ = self.classes_[np.isin(self.classes_, classes)]

    @property
    def _is_reversed(self) -> bool:
        """Whether the model's positive class is `classes_[0]`, which init_model can cause."""
        classes = self.model_.classes or []
        return len(classes) == 2 and classes != sorted(classes)

    def decision_function(self, X: Any) -> Any:
        """Return the margin of `classes_[1]` for each row of `X`, or if multiclass, all margins."""
        margins = self._predict(X, "margin")
        if margins.shape[1:] == (2,):
            return margins[:, 1] - margins[:, 0]
        return -margins if self._is_reversed else margins

    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_` for each row of `X`."""
        probabilities = self._predict(X, "value")
        if probabilities.ndim == 1:
            probabilities = inputs.map_predictions(probabilities, _prepend_complement)
        return probabilities[:, ::-1] if self._is_reversed else probabilities

    def predict(self, X: Any) -> Any:
        """Return the most probable of `classes_` for each row of `X`."""
        margins, classes = self.decision_function(X), self.classes_
        return inputs.map_predictions(
            margins, lambda m: classes[m.argmax(1) if m.ndim > 1 else 1 * (m > 0)]
        )


def _prepend_complement(probabilities: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - probabilities, probabilities])


class BaseRegressor(RegressorMixin, Estimator):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R² on `X` against `y`, weighted by `sample_weight`."""
        y, predicted, weights = map(inputs.materialize_values, (y, self.predict(X), sample_weight))
        return r2_score(y, predicted, sample_weight=weights)

    def _resolve_objective(self, y: Any, init_model: Model | None) -> Any:
        objective = self._get_requested_objective(init_model)
        if str(objective).startswith(CLASSIFIER_PREFIXES):
            raise TallyboostError(f"objective={objective!r} requires a classifier.")
        return objective or "reg:squarederror"

    def predict(self, X: Any) -> Any:
        """Return the predicted value for each row of `X`."""
        return self._predict(X, "value")


class BoostedEstimator(Estimator):
    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's fraction of the total gain."""
        check_is_fitted(self)
        gains = dict.fromkeys(self._column_names, 0.0)
        for name, gain in self.model_.importances().items():
            gains[name if name in gains else name.rpartition("[")[0]] += gain  # or a list element
        return np.array(list(gains.values())) / (sum(gains.values()) or 1)

    def apply(self, X: Any) -> Any:
        """Return the leaf that each row of `X` reaches in each tree."""
        return self._predict(X, "leaf")


class LinearEstimator(Estimator):
    _accepts_sparse = True

    @property
    def coef_(self) -> np.ndarray:
        """The coefficient of each column, if all are numeric. A classifier has a row per margin."""
        check_is_fitted(self)
        model, schema = self.model_, self.model_.fitted.schema
        if schema.categorical_features or not set(schema.features) <= set(self._column_names):
            raise AttributeError("X has categorical or list columns: see model_.coefficients.")
        names = self._column_names
        if self._is_sparse:
            names = [f"{SPARSE_COLUMN_NAMES[0]}[{index}]" for index in range(self.n_features_in_)]
        coefficients, zeros = model.coefficients, np.zeros_like(model.intercept)
        weights = np.array([coefficients.get(name, zeros) for name in names]).T
        return np.atleast_2d(weights) if isinstance(self, BaseClassifier) else weights

    @property
    def intercept_(self) -> np.ndarray:
        check_is_fitted(self)
        return np.atleast_1d(self.model_.intercept)


class BoostedClassifier(BaseClassifier, BoostedEstimator, learner="trees"):
    """Boosted trees for binary or multiclass classification."""


class BoostedRegressor(BaseRegressor, BoostedEstimator, learner="trees"):
    """Boosted trees for regression."""


class SymSGDClassifier(BaseClassifier, LinearEstimator, learner="linear"):
    """Logistic regression by parallel SGD."""


class SymSGDRegressor(BaseRegressor, LinearEstimator, learner="linear"):
    """Linear regression by parallel SGD."""


class BoostedRanker(BoostedEstimator, learner="trees"):
    """Boosted trees that rank the rows of each query."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        eval_set: EvalSet | None = None,
        eval_qid: Sequence | None = None,
        sample_weight_eval_set: Sequence | None = None,
        init_model: Any = None,
    ) -> Self:
        """As `Estimator.fit`, with each row's query id in `qid`, and in `eval_qid` for `eval_set`.

        Rows may be in any order. Instead of `qid`, the parameter `group` may name a column of `X`.
        """
        roles = {
            "weight": (sample_weight, sample_weight_eval_set),
            "group": (self._resolve_qid(qid, y), eval_qid),
        }
        return self._fit(X, y, eval_set, roles, init_model)

    def predict(self, X: Any) -> Any:
        """Return the ranking score for each row of `X`."""
        return self._predict(X, "value")

    @translate_errors()
    def score(self, X: Any, y: Any, qid: Any = None) -> float:
        """Return the last `eval_metric`, by default the objective's, on `X`, `y` and `qid`.

        A loss is negated, since scikit-learn's searches maximize the score.
        """
        check_is_fitted(self)
        X, y = self._validate_features(X, reset=False), self._validate_labels(y)
        roles = self.model_.fitted.schema.roles
        values = {"label": y, "group": self._resolve_qid(qid, y), "weight": inputs.ones_like(y)}
        columns = {r: v for r, v in values.items() if getattr(roles, r) == self._get_role_column(r)}
        table, metrics = self._build_table(X, **columns), self.eval_metric or ()
        scores = self.model_.evaluate(table, metrics, device=self.device, n_jobs=self.n_jobs)
        metrics = PARAM_SPECS["eval_metric"].validate("eval_metric", metrics)
        metric = resolve_metrics(metrics, self.model_.fitted.objective, True)[-1]
        return metric.get_signed_score(scores[metric.name])

    def _resolve_objective(self, y: Any, init_model: Model | None) -> Any:
        return self._get_requested_objective(init_model) or "rank:ndcg"

    @translate_errors()
    def _resolve_qid(self, qid: Any, y: Any) -> Any:
        if qid is not None or self.group:
            return qid
        warnings.warn("With no qid or group, all rows are ranked as one query.", stacklevel=4)
        return inputs.ones_like(self._validate_labels(y))
