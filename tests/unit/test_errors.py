import errno
import sqlite3
from contextlib import closing

import pytest

from brainmgf.errors import is_disk_full


def test_is_disk_full_uses_error_codes_not_messages():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(sqlite3.Error) as full:
            database.execute("CREATE TABLE runs (id)")
        with pytest.raises(sqlite3.Error) as missing:
            database.execute("SELECT * FROM quota")
    wrapped = RuntimeError("write failed")
    wrapped.__cause__ = OSError(errno.EDQUOT, "Quota überschritten")
    assert is_disk_full(full.value) and is_disk_full(wrapped)
    assert not is_disk_full(missing.value)
    assert not is_disk_full(PermissionError(errno.EACCES, "Permission denied", "quota/run.json"))
