"""Writes settings.md from the declarations in tallyboost/params/definitions.py."""

from pathlib import Path

from tallyboost.params.definitions import PARAM_SPECS, Params

HEADING = """# Parameters

These are keywords of `tb.train` and, with hyphens, options of `tallyboost train`. Names and
meanings follow XGBoost's scikit-learn interface. [Training](training.md) covers the other keywords.

| Parameter | Learner | Default | Values | Meaning |
|---|---|---|---|---|
"""


def page():
    lines = []
    for name, spec in PARAM_SPECS.items():
        default = getattr(Params, name)
        default_text = "" if default in (None, ()) else f"`{default}`"
        values = spec.range_text if spec.declared_type in (int, float) else ", ".join(spec.choices)
        values = values or spec.parameter_type.description
        learner = "both" if len(spec.learners) > 1 else spec.learners[0]
        lines.append(f"| `{name}` | {learner} | {default_text} | {values} | {spec.help} |\n")
    return HEADING + "".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
