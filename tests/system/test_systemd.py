"""Under a real systemd, booted for each test by `systemd-sandbox`."""

import json
import shutil

import pytest

from harness import ROOT, orderly, role, wait_for


def result(lab):
    (path,) = lab.folder.glob("state/rankwarden/jobs/*/result.json")
    return json.loads(path.read_text())


def test_start_waits_for_readiness_and_stop_keeps_the_order_past_systemds_timeouts(lab, systemd):
    # Both waits are deliberately longer than systemd's own timeouts.
    sink = "on_term(lambda: note('stop sink')); time.sleep(4); note('sink ready'); print('up'); idle()"
    rank = "on_term(lambda: (time.sleep(3), note('stop rank'))); note('rank ready'); print('up'); idle()"
    roles = [role("sink", sink, kind="sink", ready={"log": "up"}), role("rank", rank, ready={"log": "up"})]
    systemd.install(lab.job_file(*roles, on_finish="touch finished"), "TimeoutStartSec=3", "TimeoutStopSec=1")
    systemd("systemctl start job")
    assert lab.notes == ["sink ready", "rank ready"]
    wait_for(lambda: systemd.show("StatusText") == "running, 1 attempt")
    systemd("systemctl stop job")
    assert lab.notes[2:] == ["stop rank", "stop sink"]
    assert (systemd.show("Result"), systemd.show("ActiveState")) == ("success", "inactive")
    assert (result(lab)["outcome"], result(lab)["cut_short"], (lab / "finished").exists()) == ("stopped", [], True)


def test_the_delegated_cgroup_is_used_and_children_cannot_notify(lab, systemd):
    rank = orderly("rank", "mark('seen', json.dumps([list(os.environ), open('/proc/self/cgroup').read()]))")
    systemd.install(lab.job_file(rank))
    systemd("systemctl start job")
    names, cgroups = json.loads(lab.await_marks("seen")[0])
    assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"} & set(names)
    assert "/job.service/rankwarden-job-" in cgroups
    systemd("rankwarden stop")
    wait_for(lambda: systemd.show("ActiveState") == "inactive")
    assert (systemd.show("Result"), systemd.show("NRestarts")) == ("success", "0")


def test_the_watchdog_is_fed_until_the_supervisor_freezes(lab, systemd):
    systemd.install(lab.job_file(orderly("rank")), "WatchdogSec=2", "Restart=no")
    systemd("systemctl start job")
    started = int(systemd.show("ActiveEnterTimestampMonotonic"))
    wait_for(lambda: int(systemd.show("WatchdogTimestampMonotonic")) > started + 3e6, "pings beyond one period")
    assert systemd.show("ActiveState") == "active"
    supervisor = json.loads(systemd("rankwarden status --json"))["supervisor_pid"]
    systemd(f"kill -STOP {supervisor}")
    wait_for(lambda: systemd.show("ActiveState") == "failed")
    assert systemd.show("Result") == "watchdog"


@pytest.mark.parametrize(("code", "lives"), [(42, 1), (41, 2)])
def test_systemd_restarts_a_failure_but_not_a_fatal_code(lab, systemd, code, lives):
    rank = role("rank", f"first = not (HERE / 'notes').exists(); note('life'); sys.exit({code} * first)")
    systemd.install(lab.job_file(rank, fatal_exit_codes=[42]), "RestartSec=0")
    systemd("systemctl start job")
    wait_for(lambda: systemd.show("SubState") in ("failed", "dead") and len(lab.notes) >= lives)
    assert len(lab.notes) == lives
    wait_for(lambda: "culprit: rank 0" in systemd("journalctl --unit job --priority err"))
    assert "starting job-" not in systemd("journalctl --unit job --priority warning")


def test_odd_characters_in_paths_and_names_stay_text(lab, systemd):
    folder = 'a b %h $HOME "q" \\n'
    job_file = lab.file(f"{folder}/my %i job.toml", 'name = "100%\\nUser=x\\\\"\n[roles.a]\ncommand = "touch ran"')
    lab.env["PATH"] += f":/{folder}"
    systemd.install(job_file)
    assert systemd("systemd-analyze verify /run/systemd/system/job.service") == ""
    systemd("systemctl start job")
    lab.await_marks(f"{folder}/ran")
    assert (systemd.show("User"), systemd.show("Description")) == ("", "rankwarden job 100% User=x")


def test_the_template_runs_a_job_under_the_system_manager(lab, systemd):
    rank = role("rank", "note('life'); await_mark('go'); sys.exit(42)", cwd=str(lab.folder))
    (lab / "etc/rankwarden").mkdir(parents=True)
    shutil.copy(lab.job_file(rank, fatal_exit_codes=42), lab / "etc/rankwarden/my-job.toml")
    lab.file("etc/rankwarden/my-job.env", f"PATH={lab.env['PATH']}\nXDG_STATE_HOME={lab.env['XDG_STATE_HOME']}\n")
    # The sandbox has its own mounts, so this /etc/rankwarden exists nowhere else.
    systemd("mount -t overlay -o lowerdir=$PWD/etc:/etc overlay /etc")
    systemd(f"cp {ROOT}/systemd/rankwarden@.service /run/systemd/system && systemctl daemon-reload")
    assert systemd("systemd-analyze verify /run/systemd/system/rankwarden@.service") == ""
    systemd("systemctl start rankwarden@my-job")
    (lab / "go").touch()
    wait_for(lambda: systemd.show("SubState", "rankwarden@my-job") == "failed")
    assert (lab.notes, result(lab)["exit_code"]) == (["life"], 42)


def test_the_template_and_a_printed_unit_run_under_a_user_manager(lab, systemd):
    job_file = lab.job_file(orderly("rank", cwd=str(lab.folder)))
    lab.file("config/rankwarden/mine.env", f"PATH={lab.env['PATH']}\n")
    shutil.copy(job_file, lab / "config/rankwarden/mine.toml")
    lab.file("config/systemd/user/printed.service", lab.rankwarden("systemd-unit", "--user", job_file).stdout)
    shutil.copy(ROOT / "systemd/rankwarden@.service", lab / "config/systemd/user")
    places = f"XDG_RUNTIME_DIR=/run/user XDG_CONFIG_HOME={lab / 'config'} XDG_STATE_HOME={lab / 'state'}"
    manager = f"env --unset SYSTEMD_UNIT_PATH {places} /lib/systemd/systemd --user --unit=basic.target"
    systemd(f"mkdir /run/user && systemd-run --property Type=notify --property Delegate=yes {manager}")
    for unit in ("rankwarden@mine", "printed"):
        systemd(f"{places} systemctl --user start {unit} && {places} systemctl --user stop {unit}")
        assert systemd(f"{places} systemctl --user show --value --property Result {unit}") == "success"
    assert lab.notes == ["start rank", "stop rank"] * 2
