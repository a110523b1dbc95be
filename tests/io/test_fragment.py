"""A new data source needs only a `Fragment` subclass and a branch where sources are opened."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from support import make_table, serialize_model

import tallyboost as tb
from tallyboost.data.column_batch import ArrowColumns, ColumnBatch
from tallyboost.io import source
from tallyboost.io.fragment import Fragment
from tallyboost.io.spill import SpillFile


@pytest.fixture
def csv_data(tmp_path, monkeypatch):
    """The paths of two CSV files, and the table of their rows."""

    @dataclass(frozen=True)
    class CsvFragment(Fragment):  # local, so that workers receive it by value
        is_file = True

        def read_batches(self, options, batch_rows):
            table = pa.csv.read_csv(self.name).slice(self.start, self.row_count)
            for batch in table.select(options.columns).to_batches(batch_rows):
                yield ColumnBatch(len(batch), [ArrowColumns(batch)])

    def open_fragments(data, *args):
        if not (isinstance(data, str) and data.endswith(".csv")):
            return open_builtin_fragments(data, *args)
        rows = pa.csv.read_csv(data)
        return [(CsvFragment(data, 0, len(rows)), rows.schema)]

    table, paths = make_table(9000, 3), [str(tmp_path / f"{index}.csv") for index in range(2)]
    table = table.append_column("city", [np.where(table["f0"].to_numpy() > 1, "Oslo", "Rome")])
    pa.csv.write_csv(table[:5000], paths[0])
    pa.csv.write_csv(table[5000:], paths[1])
    open_builtin_fragments = source.open_fragments
    monkeypatch.setattr(source, "open_fragments", open_fragments)
    return paths, pa.concat_tables(map(pa.csv.read_csv, paths))


def test_a_minimal_fragment_trains_and_predicts(csv_data):
    data, table = csv_data
    model, expected = (tb.train(d, "label", n_estimators=2, device="cpu") for d in (data, table))
    assert serialize_model(model) == serialize_model(expected)
    np.testing.assert_array_equal(model.predict(data), expected.predict(table))


def test_a_minimal_fragment_is_read_on_a_cluster(csv_data, clusters):
    data, table = csv_data
    model = tb.train(table, "label", n_estimators=2, device="cpu")
    expected = model.evaluate(table, device="cpu")
    assert model.evaluate(data, client=clusters(2), device="cpu") == expected


def test_tables_and_arrays_share_a_spill_file(tmp_path):
    file, table, values = SpillFile(str(tmp_path)), make_table(1001), np.arange(777)
    pairs = [(file.write_table(table), file.write_array(values)) for _ in range(2)]
    for map_table, array in pairs:
        assert map_table().equals(table)
        np.testing.assert_array_equal(array.read(), values)
