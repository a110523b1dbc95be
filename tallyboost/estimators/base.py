"""The base class of the estimators: input validation, fitting and prediction."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from tallyboost.core import Model, resolve_init_model
from tallyboost.data.dtypes import get_library_name
from tallyboost.estimators import inputs
from tallyboost.estimators.parameters import add_estimator_params
from tallyboost.exceptions import TallyboostError
from tallyboost.training import train

BINARY_OBJECTIVES = ("binary:logistic", "binary:hinge")
FIT_ARGUMENT_BY_ROLE = {"label": "y", "weight": "sample_weight", "group": "qid"}
EVAL_ARGUMENT_BY_ROLE = {"weight": "sample_weight_eval_set", "group": "eval_qid"}

EvalSet = Sequence[tuple[Any, Any]]  # (X, y) pairs
RoleValues = Mapping[str, tuple[Any, Any]]  # by role: (training values, values of each eval_set)


class EstimatorError(TallyboostError, ValueError):
    """scikit-learn's tools expect a ValueError for invalid data or parameters."""


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise a TallyboostError as an EstimatorError."""
    try:
        yield
    except TallyboostError as error:
        raise EstimatorError(str(error)) from error


class Estimator(BaseEstimator):
    """A subclass with the class keyword `learner` has that learner's parameters."""

    _learner: ClassVar[str]
    _accepts_sparse = False

    def __init_subclass__(cls, learner: str | None = None, **kwargs: Any) -> None:
        if learner:
            cls._learner = learner
            add_estimator_params(cls, learner)
        super().__init_subclass__(**kwargs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        tags.input_tags.sparse = self._accepts_sparse
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: EvalSet | None = None,
        sample_weight_eval_set: Sequence | None = None,
        init_model: Any = None,
    ) -> Self:
        """Train on `X`, `y` and `sample_weight`, continuing from `init_model` if there is one.

        `eval_set` lists (X, y) pairs, named validation_0 and so on, and `sample_weight_eval_set`
        their weights.
        """
        roles = {"weight": (sample_weight, sample_weight_eval_set)}
        return self._fit(X, y, eval_set, roles, init_model)

    @translate_errors()
    def _fit(self, X: Any, y: Any, eval_set: Any, roles: RoleValues, init_model: Any) -> Self:
        if isinstance(init_model, Estimator):
            check_is_fitted(init_model)
        init_model = resolve_init_model(getattr(init_model, "model_", init_model))
        self.__dict__.pop("model_", None)
        X, y = self._validate_features(X, reset=True), self._validate_labels(y)
        self._frame_labels = inputs.get_column_labels(X) if inputs.is_dataframe(X) else None
        self._column_names = self._frame_labels or [f"f{i}" for i in range(self.n_features_in_)]
        params = {k: v for k, v in self.get_params(deep=False).items() if v is not None}
        params |= {"learner": self._learner, "objective": self._resolve_objective(y, init_model)}
        is_new_binary = not init_model and params["objective"] in BINARY_OBJECTIVES
        if is_new_binary and self.classes_.dtype.kind in "OUS":
            label = self.classes_[-1]  # scikit-learn treats the last class as positive
            params["positive_class"] = label.decode() if isinstance(label, bytes) else label
        params |= {"sparse": inputs.SPARSE_COLUMN_NAMES} if self._is_sparse else {}
        if isinstance(state := params.get("random_state"), np.random.RandomState):
            params["random_state"] = state.randint(2**31)
        weights, valid_weights = roles["weight"]
        if weights is None and valid_weights is not None:
            roles = {**roles, "weight": (inputs.ones_like(y), valid_weights)}
        roles = {role: pair for role, pair in roles.items() if pair[0] is not None}
        for role in roles.keys() & params.keys():
            argument = FIT_ARGUMENT_BY_ROLE[role]
            raise TallyboostError(f"Pass either {argument} or {role}={params[role]!r}, not both.")
        valid = {
            f"validation_{index}": self._build_valid_table(index, pair, roles)
            for index, pair in enumerate(eval_set or ())
        }
        params |= {role: self._get_role_column(role) for role in roles}
        data = self._build_table(
            X, label=y, **{role: values for role, (values, _) in roles.items()}
        )
        label_column = self._get_role_column("label")
        self.model_ = train(data, label_column, valid=valid, init_model=init_model, **params)
        self._finish_fit()
        self.evals_result_, self.best_iteration_ = self.model_.history, self.model_.best_iteration
        return self

    def _finish_fit(self) -> None:
        """Called once `model_` is set."""

    def _resolve_objective(self, y: Any, init_model: Model | None) -> Any:
        """Return an objective that is valid for this estimator type, `y` and `init_model`."""
        raise NotImplementedError

    def _get_requested_objective(self, init_model: Model | None) -> Any:
        """A custom objective is not stored in `init_model`, so it cannot be inherited."""
        if self.objective or not init_model or init_model.fitted.objective.is_custom:
            return self.objective or None
        return init_model.objective

    def _build_valid_table(self, index: int, pair: Any, roles: RoleValues) -> Any:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TallyboostError(f"eval_set[{index}] must be an (X, y) pair.")
        X, y = self._validate_features(pair[0], reset=False), self._validate_labels(pair[1])
        columns = {}
        for role, (_, values) in roles.items():
            if not isinstance(values, list | tuple | None):
                argument = EVAL_ARGUMENT_BY_ROLE[role]
                raise TallyboostError(f"{argument} must be a list, not {type(values).__name__}.")
            columns[role] = values[index] if values and index < len(values) else None
        if "weight" in columns and columns["weight"] is None:
            columns["weight"] = inputs.ones_like(y)
        if "group" in columns and columns["group"] is None:
            raise TallyboostError(f"eval_qid must contain the query ids of eval_set[{index}].")
        return self._build_table(X, label=y, **columns)

    def _get_role_column(self, role: str) -> str:
        name = FIT_ARGUMENT_BY_ROLE[role]
        while name in self._column_names:
            name += "_"
        return name

    def _build_table(self, X: Any, **roles: Any) -> Any:
        weights = roles.get("weight")
        if weights is not None and not inputs.is_dask_collection(weights):
            weights = inputs.to_numpy(weights)
            roles["weight"] = check_array(weights, ensure_2d=False, input_name="sample_weight")
            if not roles["weight"].any():
                raise TallyboostError("Every sample_weight is zero.")
        columns = {self._get_role_column(role): values for role, values in roles.items()}
        return inputs.append_columns(X, self._column_names, columns)

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Validate `X`, without converting a dataframe, a Dask collection or a CuPy array."""
        if reset:
            self._is_sparse = issparse(X)
        is_frame, is_lazy = inputs.is_dataframe(X), inputs.is_dask_collection(X)
        if self._is_sparse or not (is_frame or is_lazy or get_library_name(X) == "cupy"):
            formats = self._accepts_sparse and "csr"
            X = validate_data(self, X, reset=reset, accept_sparse=formats, ensure_all_finite=False)
            if self._is_sparse:
                return inputs.sparse_to_table(X)
            return X.toarray() if issparse(X) else X
        metadata = X._meta if is_lazy and is_frame else X
        validate_data(self, metadata, reset=reset, skip_check_array=True)
        return X if reset or not is_frame else self._match_columns(X)

    def _match_columns(self, frame: Any) -> Any:
        """Order `frame`'s columns as in `fit`. scikit-learn compares only string names."""
        expected, actual = self._frame_labels, inputs.get_column_labels(frame)
        if expected is None or actual == expected:
            return frame
        if sorted(actual) == sorted(expected):
            return inputs.select_columns(frame, [actual.index(name) for name in expected])
        is_positional = list(map(str, range(len(actual)))) in (actual, expected)  # like an array
        if is_positional and not {*actual} & {*expected}:
            return frame
        raise TallyboostError(f"X has the columns {actual}, but had {expected} in fit.")

    def _validate_labels(self, y: Any) -> Any:
        if y is None:
            name = type(self).__name__
            raise TallyboostError(f"{name} requires y to be passed, but the target y is None.")
        if inputs.is_dask_collection(y):
            return y
        y = column_or_1d(inputs.to_numpy(y), warn=True)
        dtype = None if is_classifier(self) else "numeric"
        return check_array(y, ensure_2d=False, dtype=dtype, input_name="y")

    @translate_errors()
    def _predict(self, X: Any, output: str) -> Any:
        check_is_fitted(self)
        X, features = self._validate_features(X, reset=False), self.model_.features
        if inputs.is_dataframe(X):
            X = inputs.with_column_names(X, self._column_names)
        elif features != self._column_names:
            X = X[:, [self._column_names.index(name) for name in features]]
        result = self.model_.predict(X, output, n_jobs=self.n_jobs)
        if inputs.is_dask_collection(X):
            return inputs.map_predictions(result, np.asarray)
        return inputs.to_numpy(result)
