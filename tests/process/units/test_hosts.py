"""A host that is only added to the registry gets all that Slurm and systemd get."""

import signal

WITH_ACME = """
    import os, runpy, signal, sys, time
    from rankwarden.core.records import events, journal
    from rankwarden.hosts import base, registry

    class Acme(base.Host):
        name = "Acme"
        variable_prefixes = ("ACME_",)
        warning_signal = signal.SIGUSR1

        @classmethod
        def claim(cls, plan):
            return cls()

        def start(self, services):
            self.services = services

        def on_sigterm(self):
            self.services.record(journal.HostDeadlineLearnt(seconds=1))
            self.services.post(events.HostDeadline(time.monotonic() + 0.5))

        def finish(self, ending, status):
            return status._replace(exit_code=77, die_by=None)

    registry.KNOWN_HOSTS += (Acme,)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def start(lab, *words, **options):
    return lab.start(*words, prefix=["python", lab.file("acme.py", WITH_ACME)], **options)


def test_its_deadline_cuts_the_grace_short_under_its_own_name(lab):
    job = start(lab, "--grace=1h", lab.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); mark('up'); idle()"))
    lab.await_marks("up")
    assert job.signal(signal.SIGTERM).wait().status == 77
    assert len(job.result["cut_short"]) == 1
    assert "Acme will kill the job 1 s after its SIGTERM" in job.stderr


def test_its_warning_is_a_preemption(lab):
    job = start(lab, lab.script("mark('up'); idle()"))
    lab.await_marks("up")
    assert job.signal(signal.SIGUSR1).wait().result["outcome"] == "preempted"
    assert "preempted on Acme's warning" in job.stderr


def test_its_variables_do_not_make_each_run_learn_its_imports_anew(lab):
    script = lab.file("job.py", "print()\nimport numpy")
    for number in "12":
        start(lab, "--preload=numpy", script, env={"ACME_JOB": number}).wait()
    assert len(list((lab / "cache/rankwarden/imports").iterdir())) == 1
