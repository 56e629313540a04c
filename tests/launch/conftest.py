import pytest

from tests.launch.helpers import end_ranks, write_text_file


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_text_file()


@pytest.fixture(scope="module", autouse=True)
def lasting_ranks():
    yield
    end_ranks()
