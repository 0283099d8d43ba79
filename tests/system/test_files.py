import os

import pytest

from alf_lite.system.files import replacing, write_atomically


def test_a_file_is_replaced_only_by_a_whole_one(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, "old")
    with pytest.raises(KeyError), replacing(path) as partial:
        partial.write_text("half")
        raise KeyError
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    write_atomically(path, "new")
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("has_links", [True, False])
def test_of_two_writers_that_must_not_replace_the_first_to_finish_wins(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    path = tmp_path / "file"
    with pytest.raises(FileExistsError), replacing(path, exist_ok=False) as slow:
        slow.write_text("slow")
        with replacing(path, exist_ok=False) as quick:
            quick.write_text("quick")
    with pytest.raises(FileExistsError), replacing(path, exist_ok=False):
        pytest.fail("a name that is taken is refused before any work")
    assert path.read_text() == "quick" and list(tmp_path.iterdir()) == [path]
