"""A process replaces and deletes files in its state folder, so it takes only one that is empty or its own."""

import pytest

from pulse_swarm.errors import UserError
from pulse_swarm.store.folder import StateFolder
from support.runs import identity

KEY = identity("a").key_file()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": b"mine"},
        {"model/config.json": b"{}"},
        {"code/train.py": b"", "format": b"1\n"},
        {"blobs/photo": b"mine"},
        {"lock": b"mine"},
        {"manifest": b"mine", "identity.key": b"mine"},
        {"identity.key": KEY, "model/config.json": b"{}"},
    ],
)
def test_a_folder_with_other_files_is_refused_untouched(tmp_path, files):
    fill(tmp_path, files)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not a state folder"), StateFolder.claim(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_a_model_that_no_run_has_put_there_is_not_ours(tmp_path):
    with StateFolder.claim(tmp_path):
        fill(tmp_path, {"model/config.json": b"{}"})
    with pytest.raises(UserError, match="'model'"), StateFolder.claim(tmp_path):
        pass


@pytest.mark.parametrize(
    "files",
    [
        {"lost+found/x": b"", ".DS_Store": b""},
        {"lock": b"12"},
        {"identity.key": KEY, "organiser.key": KEY, "manifest": b"from a backup"},
        {
            "identity.key": KEY,
            "lock": b"12",
            "format": b"\xff",
            "blobs/a": b"",
            "manifest": b"",
            "model/a": b"",
            "notes.txt": b"",
        },
    ],
    ids=["a disk of its own", "a first start that crashed", "a backup", "a damaged format"],
)
def test_a_folder_of_ours_is_taken(tmp_path, files):
    fill(tmp_path, files)
    with StateFolder.claim(tmp_path):
        assert (tmp_path / "format").read_text() == "1\n"
