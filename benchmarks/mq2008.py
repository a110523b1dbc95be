"""Five-fold NDCG@10 on LETOR MQ2008, from Parquet on a local cluster, against XGBoost.

    python benchmarks/mq2008.py DIRECTORY --gpus 1

DIRECTORY contains Parquet files with the columns qid, label and the features. Queries are assigned
to folds round-robin, and those with no relevant document are not scored.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import workloads
import xgboost

import tallyboost as tb
from tallyboost.cli.local_cluster import open_local_client

COMMON_PARAMS = {"max_depth": 6, "learning_rate": 0.1}
ROUND_COUNT = 200


def get_features(table):
    return table.drop_columns(["qid", "label"]).to_pandas()


def score_fold(train, test, device):
    """Return the NDCG@10 on `test` of tallyboost and XGBoost, and tallyboost's report."""
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(train, Path(directory, "train.parquet"))
        options = {"group": "qid", "n_estimators": ROUND_COUNT, "device": device, **COMMON_PARAMS}
        model = tb.train(directory, "label", **options)
    data = xgboost.DMatrix(
        get_features(train), train["label"].to_numpy(), qid=train["qid"].to_numpy()
    )
    params = {"objective": "rank:ndcg", "device": device, **COMMON_PARAMS}
    booster = xgboost.train(params, data, ROUND_COUNT)
    predictions = model.predict(test), booster.predict(xgboost.DMatrix(get_features(test)))
    labels, queries = test["label"].to_numpy(), test["qid"].to_numpy()
    ndcgs = [workloads.compute_mean_ndcg(labels, scores, queries) for scores in predictions]
    return ndcgs, model.report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--gpus", type=int, default=0)
    options = parser.parse_args()
    table = pq.read_table(options.directory).sort_by("qid")
    folds, scores = np.unique(table["qid"], return_inverse=True)[1] % 5, []
    with open_local_client(2, options.gpus):
        for fold in range(5):
            tables = table.filter(folds != fold), table.filter(folds == fold)
            fold_scores, report = score_fold(*tables, "cuda" if options.gpus else "cpu")
            scores.append(fold_scores)
    tallyboost_ndcg, xgboost_ndcg = np.mean(scores, axis=0)
    backend = f"{report['device']}, {report['reader']}"
    print(f"tallyboost {tallyboost_ndcg:.4f} ({backend}), xgboost {xgboost_ndcg:.4f}")


if __name__ == "__main__":
    main()
