import json


def test_the_status_of_an_ended_job_counts_the_resumes_of_its_early_attempts_too(lab):
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={})
        for _ in range(3):
            state.commit()
        sys.exit(ATTEMPT < 6)
    """)
    job = lab.run("--state-interval=2", "--max-restarts=6", "--max-backoff=0", script)
    assert json.loads(lab.rankwarden("status", "--json").stdout)["kept_state"] == job.result["kept_state"]
    assert (job.result["kept_state"]["resumes"], job.result["kept_state"]["steps_lost"]) == (6, 6)
