"""Resolves monotone and interaction constraints to feature names."""

from __future__ import annotations

from tallyboost.data.schema import FeatureSchema
from tallyboost.exceptions import TallyboostError, format_suggestion
from tallyboost.params.definitions import Params


def check_constraints(params: Params, schema: FeatureSchema) -> None:
    """Raise if the monotone or interaction constraints in `params` are invalid for `schema`."""
    parse_interaction_constraints(params, schema.features)
    signs = parse_monotone_constraints(params, schema.features)
    for name in filter(signs.get, schema.categorical_features):
        raise TallyboostError(
            f"monotone_constraints is {signs[name]} for {name!r}, which is categorical, so it "
            "cannot have a monotone constraint."
        )


def parse_monotone_constraints(params: Params, features: tuple[str, ...]) -> dict[str, int]:
    """Return the signs in `params.monotone_constraints`, keyed by the names in `features`."""
    signs = params.monotone_constraints
    if isinstance(signs, dict):
        return {
            _resolve_feature("monotone_constraints", key, features): signs[key] for key in signs
        }
    if signs and len(signs) != len(features):
        raise TallyboostError(
            f"monotone_constraints has {len(signs)} entries for {len(features)} features. "
            "Pass one entry per feature, or a dict keyed by feature name."
        )
    return dict(zip(features, signs, strict=False))


def parse_interaction_constraints(params: Params, features: tuple[str, ...]) -> list[set[str]]:
    """Return `params.interaction_constraints` as sets of names from `features`.

    If there is any group, each unlisted feature forms a singleton group.
    """
    groups = [
        {_resolve_feature("interaction_constraints", key, features) for key in group}
        for group in params.interaction_constraints
    ]
    grouped = set().union(*groups)
    return groups + [{name} for name in features if groups and name not in grouped]


def _resolve_feature(param_name: str, key: str | int, features: tuple[str, ...]) -> str:
    if isinstance(key, int) and 0 <= key < len(features):
        return features[key]
    if key not in features:
        suggestion = format_suggestion(key, features)
        raise TallyboostError(f"{param_name} names {key!r}, which is not a feature.{suggestion}")
    return str(key)
