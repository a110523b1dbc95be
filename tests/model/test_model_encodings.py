import codecs
from pathlib import Path

import pytest

import tallyboost as tb

MODEL_DIRECTORY = Path(__file__).parents[1] / "models"


@pytest.mark.parametrize("file_name", ["version-2-trees.json", "version-2-linear.json"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_model_file_with_bom_loads(tmp_path, file_name, bom, encoding):
    text = "\r\n" + (MODEL_DIRECTORY / file_name).read_text().replace("\n", "\r\n")
    (tmp_path / "input.json").write_bytes(bom + text.encode(encoding))
    tb.load(tmp_path / "input.json").save(tmp_path / "actual.json")
    tb.load(MODEL_DIRECTORY / file_name).save(tmp_path / "expected.json")
    assert (tmp_path / "actual.json").read_bytes() == (tmp_path / "expected.json").read_bytes()


@pytest.mark.parametrize("content", [b"PAR1\x15\x04", codecs.BOM_UTF8 + b"a,b\n", b"\xff\xfe\x00"])
def test_data_file_is_rejected(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(tb.TallyboostError, match="bad format"):
        tb.load(tmp_path / "data")
