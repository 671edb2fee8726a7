import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from ssd_lightning.cli.main import run
from ssd_lightning.data.archives import extract_tar
from tests.sweep.processes import Command

if "PYTEST_XDIST_WORKER" in os.environ:  # most tests are too small to keep two threads busy
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _no_account_and_a_cache_of_our_own(tmp_path_factory):
    from huggingface_hub.constants import HF_HOME

    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        own = {"XDG_CACHE_HOME": home, "NETRC": home / "netrc", "WANDB_CONFIG_DIR": home, "HF_HOME": HF_HOME}
        for name, value in (own | {"WANDB_ERROR_REPORTING": "false", "COLUMNS": 160}).items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(autouse=True)
def _no_shared_wandb_service():
    """A command's workers start before it uses W&B itself. In a later test they would inherit its service."""
    yield
    if "WANDB_SERVICE" in os.environ:
        sys.modules["wandb"].teardown()


@pytest.fixture(autouse=True)
def _no_process_left_running():
    yield
    Command.kill_all()


@pytest.fixture(scope="session")
def real():
    if "SSD_TEST_DATA" not in os.environ:
        pytest.skip("needs real data: set SSD_TEST_DATA")
    return Path(os.environ["SSD_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def voc_mini(real):
    return real / "voc2007-mini" / "VOC2007"


@pytest.fixture(scope="session")
def voc_labels(real, tmp_path_factory):
    """All of VOC2007's annotations, and a detector's results on its test split."""
    folder = tmp_path_factory.mktemp("voc")
    for name in ("voc2007-annotations", "voc2007-test-detections"):
        extract_tar(real / f"{name}.tar.xz", folder)
    return folder


@pytest.fixture
def ssd(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        logs = "".join(path.read_text() for path in tmp_path.rglob("worker.log"))
        assert code == status, out + err + logs
        return SimpleNamespace(out=out, err=err)

    return call


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def opened(browser):
    """Opens a file with no network, and fails the test on any error or request."""
    context, problems = browser.new_context(offline=True), []

    def open_(path):
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(path.resolve().as_uri())
        return page

    yield open_
    context.close()
    assert not problems
