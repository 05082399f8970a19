import unicodedata

import numpy as np
import pytest

from brainmgf.data.table.ids import normalize_id


@pytest.mark.parametrize(
    "spellings",
    [
        ["007", "7", "7.0", "7,0", "sub-07", "SUB_7", " 7\u00a0", "\u200b7", 7, np.float64(7)],
        ["sub-b7", "b7", "B07", "b-7"],
        ["1007", "1007.0", "1,007", "1.007E+03", np.uint16(1007)],
        ["NDAR_INV1A", "sub-NDARINV1A"],
        ["0", "000", "0.0"],
        [unicodedata.normalize(form, "É1") for form in ("NFC", "NFD")],
    ],
)
def test_spellings_of_one_id_have_one_key(spellings):
    assert len({*map(normalize_id, spellings)}) == 1


def test_distinct_ids_have_distinct_keys():
    ids = ["1", "10", "100", "1.1", "1.01", "1.10", "1-11", "11-1", "111", "a1", "1a", "1e2", "-1"]
    ids += ["subject1", "é1", "e1", "12345678901234567890", "12345678901234567891"]
    assert len({*map(normalize_id, ids)}) == len(ids)
