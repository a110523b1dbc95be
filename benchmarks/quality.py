"""Scores real datasets against XGBoost, LightGBM and CatBoost, with matched and default params.

    python benchmarks/quality.py DIRECTORY [--datasets adult letter] [--cache DIRECTORY]

DIRECTORY contains index.json, and for each dataset train.parquet and test.parquet with `label` and,
for ranking, `qid`. Ranking datasets and small test sets are scored by five-fold cross-validation.
Differences between two libraries are paired by row or query, and printed in standard errors.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import xlogy
from sklearn.metrics import ndcg_score

import tallyboost as tb

SMALL_TEST_ROWS = 2000
OBJECTIVES = {  # for tallyboost and XGBoost, for LightGBM, and for CatBoost
    "binary": ("binary:logistic", "binary", "Logloss"),
    "linear_binary": ("binary:logistic", "binary", "Logloss"),
    "multiclass": ("multi:softprob", "multiclass", "MultiClass"),
    "regression": ("reg:squarederror", "regression", "RMSE"),
    "count": ("count:poisson", "poisson", "Poisson"),
    "ranking": ("rank:ndcg", "lambdarank", "YetiRank"),
}
MATCHED_PARAMS = {"n_estimators": 200, "learning_rate": 0.1, "max_depth": 6, "reg_lambda": 1.0}
XGBOOST_DEFAULTS = {"min_child_weight": 1.0, "subsample": 1.0, "colsample_bynode": 1.0}


@dataclass
class Split:
    task: str
    categorical: list[str]
    train: pd.DataFrame
    test: pd.DataFrame

    def get_features(self, as_strings=False):
        """Return the peers' train and test frames: numeric times, and the training categories."""
        frames = [
            rows.drop(columns=["label", "qid"], errors="ignore") for rows in (self.train, self.test)
        ]
        for name in frames[0]:
            categories = pd.Index(frames[0][name].dropna().unique())
            for frame in frames:
                if name in self.categorical and as_strings:
                    frame[name] = frame[name].astype(object).map(str)
                elif name in self.categorical:
                    codes = categories.get_indexer(frame[name])
                    frame[name] = pd.Categorical.from_codes(codes, range(len(categories)))
                elif frame[name].dtype.kind not in "biuf":
                    frame[name] = pd.to_datetime(frame[name]).astype("int64").astype(float)
        return frames

    def compute_losses(self, predicted):
        """Return the loss of `predicted` per row, or per query with a relevant row and 2+ rows."""
        label = self.test["label"].to_numpy()
        if self.task == "ranking":
            queries = self.test.groupby("qid", sort=False).indices.values()
            usable = [rows for rows in queries if label[rows].any() and len(rows) > 1]
            return [1 - ndcg_score([2.0 ** label[r] - 1], [predicted[r]], k=10) for r in usable]
        if self.task == "regression":
            return (predicted - label) ** 2
        if self.task == "count":
            return 2 * (xlogy(label, label / predicted) - label + predicted)
        if predicted.ndim == 1:
            predicted = np.stack([1 - predicted, predicted], 1)
        return -np.log(predicted[np.arange(len(label)), label].clip(1e-15))


def read_splits(directory, metadata):
    train, test = (pd.read_parquet(directory / f"{part}.parquet") for part in ("train", "test"))
    valid = [pd.read_parquet(path) for path in directory.glob("valid.parquet")]
    rows = pd.concat([train, test, *valid], ignore_index=True)
    if metadata["task"] == "multiclass":
        rows["label"] = np.unique(rows["label"], return_inverse=True)[1]
    test_masks = [rows.index >= len(train)]
    if metadata["task"] == "ranking" or len(test) < SMALL_TEST_ROWS:
        group_ids = pd.factorize(rows["qid"])[0] if "qid" in rows else rows.index.to_numpy()
        rows = rows.assign(qid=group_ids) if "qid" in rows else rows
        folds = np.random.default_rng(0).permutation(group_ids.max() + 1)[group_ids] % 5
        test_masks = [folds == fold for fold in range(5)]
    task, categorical = metadata["task"], metadata["categorical"]
    return [Split(task, categorical, rows[~mask], rows[mask]) for mask in test_masks]


def run_tallyboost(split, matched, **overrides):
    options = (MATCHED_PARAMS | XGBOOST_DEFAULTS if matched else {}) | overrides
    options |= {"objective": OBJECTIVES[split.task][0], "categorical": split.categorical}
    group = "qid" if split.task == "ranking" else None
    return tb.train(split.train, "label", group=group, device="cpu", **options).predict(split.test)


def run_xgboost(split, matched):
    import xgboost

    (x, test_x), label = split.get_features(), split.train["label"]
    options = {"objective": OBJECTIVES[split.task][0], **(MATCHED_PARAMS if matched else {})}
    options |= {"num_class": label.nunique()} if split.task == "multiclass" else {}
    data = xgboost.DMatrix(x, label, qid=split.train.get("qid"), enable_categorical=True)
    rounds = options.pop("n_estimators", 100)
    return xgboost.train(options, data, rounds).inplace_predict(test_x)


def run_lightgbm(split, matched):
    import lightgbm

    (x, test_x), label = split.get_features(), split.train["label"]
    options = {"objective": OBJECTIVES[split.task][1], "verbose": -1}
    if matched:
        options |= MATCHED_PARAMS | {
            "num_leaves": 64,
            "min_child_weight": 1,
            "min_child_samples": 0,
        }
    options |= {"num_class": label.nunique()} if split.task == "multiclass" else {}
    sizes = split.train.groupby("qid", sort=False).size() if split.task == "ranking" else None
    return lightgbm.train(options, lightgbm.Dataset(x, label, group=sizes)).predict(test_x)


def run_catboost(split, matched):
    import catboost

    (x, test_x), label = split.get_features(as_strings=True), split.train["label"]
    options = {"loss_function": OBJECTIVES[split.task][2], "allow_writing_files": False}
    data = catboost.Pool(x, label, split.categorical, group_id=split.train.get("qid"))
    model = catboost.CatBoost(options | (MATCHED_PARAMS if matched else {})).fit(
        data, verbose=False
    )
    prediction_types = {
        "regression": "RawFormulaVal",
        "ranking": "RawFormulaVal",
        "count": "Exponent",
    }
    return model.predict(test_x, prediction_types.get(split.task, "Probability"))


PEERS = {"xgboost": run_xgboost, "lightgbm": run_lightgbm, "catboost": run_catboost}


def compute_fold_losses(run, folds, matched, cache_path=None, **overrides):
    if cache_path and cache_path.exists():
        return np.load(cache_path)
    losses = np.concatenate(
        [split.compute_losses(run(split, matched, **overrides)) for split in folds]
    )
    if cache_path:
        np.save(cache_path, losses)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cache", type=Path, help="a directory to cache the peers' losses")
    options = parser.parse_args()
    index = json.loads((options.directory / "index.json").read_text())["datasets"]
    names = options.datasets or [name for name in index if index[name]["task"] in OBJECTIVES]
    for matched in (True, False):
        title = "Matched parameters" if matched else "Default parameters"
        print(title, "(tallyboost's loss minus the peer's, in standard errors)")
        ratios = {peer: [] for peer in options.peers}
        for name in names:
            folds = read_splits(options.directory / name, index[name])
            losses = compute_fold_losses(run_tallyboost, folds, matched)
            cells = [f"tallyboost {losses.mean():.5g}"]
            for peer in options.peers:
                cache_path = options.cache and options.cache / f"{name}-{peer}-{matched}.npy"
                peer_losses = compute_fold_losses(PEERS[peer], folds, matched, cache_path)
                differences = losses - peer_losses
                z_score = differences.mean() / (differences.std() / len(differences) ** 0.5)
                cells.append(f"{peer} {peer_losses.mean():.5g} ({z_score:+.1f})")
                ratios[peer].append(losses.mean() / peer_losses.mean())
            print(f"  {name}: {', '.join(cells)}", flush=True)
        means = (f"{peer} {np.exp(np.log(ratios[peer]).mean()):.3f}" for peer in ratios)
        print("  ratio to the peer's loss, geometric mean:", ", ".join(means))


if __name__ == "__main__":
    main()
