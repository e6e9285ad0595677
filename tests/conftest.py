import os
import shutil
import signal
import sys

import pytest
from hypothesis import settings

from roadseg.telemetry import disable_telemetry

disable_telemetry()
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(monkeypatch, capfd):
    """Run `roadseg ...` in this process. `fails=` is text that the error must hold."""
    from roadseg.cli.main import main

    def run(*arguments, fails=None):
        monkeypatch.setattr(sys, "argv", ["roadseg", *map(str, arguments)])
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capfd.readouterr()
        code = 0
        try:
            main()
        except SystemExit as exit_request:
            code = exit_request.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        text = "".join(capfd.readouterr()) + (code if isinstance(code, str) else "")
        assert bool(code) == (fails is not None), text
        assert (fails or "") in text
        return text

    return run


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from roadseg.tracking import client

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    client.create_client(f"sqlite:///{path}", create_database=True)
    return path


@pytest.fixture
def mlflow(empty_database, tmp_path):
    """Return a client of the working directory's store, which is copied because creating one is slow."""
    from roadseg.tracking import client

    shutil.copy(empty_database, tmp_path / "mlflow.db")
    return client.create_client(client.get_tracking_uri())


@pytest.fixture
def data(tmp_path):
    from helpers import write_dataset

    return write_dataset(tmp_path / "data", 10)
