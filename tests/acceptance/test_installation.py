import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.support.site import ROOT, environment


def test_the_wheel_migrates_and_delivers_outside_the_checkout(empty_site, relay, tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
        assert {"notifyd/py.typed", "notifyd/store/alembic/env.py"} <= set(archive.namelist())
        assert not [name for name in archive.namelist() if not name.startswith("notifyd")]

    def python(*arguments):
        env = environment(PYTHONPATH=str(tmp_path / "installed"), NOTIFYD_CONFIG=str(empty_site.config))
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env, text=True)

    assert str(tmp_path) in python("-c", "from notifyd.store.migrations import *; print(migrations_directory())")
    python("-m", "notifyd", "migrate")
    empty_site.insert()
    python("-m", "notifyd", "run", "--once")
    assert (len(relay.mails), empty_site.count("audit")) == (1, 1)


def test_the_demo_shows_three_fates_and_ignores_the_users_settings(site, relay):
    command = [sys.executable, "-m", "notifyd", "demo"]
    shown = subprocess.check_output(command, env=environment(NOTIFYD_SMTP__PORT=str(relay.port)), text=True)
    audit = shown.partition("notifyd.audit:\n")[2].splitlines()[1:4]
    assert [line.split()[2:4] for line in audit] == [["done", "29"], ["done", "28"], ["rejected", "29"]]
    assert ("message_deferred" in shown, relay.connections) == (True, 0)
