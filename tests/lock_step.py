"""Ranks that wait for each other at every step and count that as torch does, without the cost of importing it."""

from types import SimpleNamespace

from rankwarden.report.health import health_json, read_health
from rankwarden.runs.folder import RunFolder

LOCK_STEP = """
        import contextlib, rankwarden

        WORLD, begun, pipes = int(os.environ["WORLD_SIZE"]), 0, []
        for rank in range(WORLD):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(HERE / f"pipe{rank}")
            pipes.append(os.open(HERE / f"pipe{rank}", os.O_RDWR))
        counts = lambda: {"collectives": begun, "groups": [("0", [(0, WORLD, 1)], begun, False)]}
        sys.modules["_rankwarden_probe.progress"].sources.append(counts)

        def step(seconds):
            global begun
            time.sleep(seconds)
            begun += 1
            for pipe in pipes:
                os.write(pipe, b".")
            for pipe in pipes:
                os.read(pipes[RANK], 1)
            rankwarden.heartbeat()
"""


def samples_of(job, rank):
    ranks = health_json(read_health(RunFolder(job.run_dir).health))
    return [SimpleNamespace(**sample) for each in ranks if each["rank"] == rank for sample in each["samples"]]
