"""Keeping state that is on a GPU, where a copy overlaps with the next step."""

import pytest

SCRIPT = """
    import hashlib, rankwarden, torch
    torch.manual_seed(0)
    layers = torch.nn.Linear(4096, 4096), torch.nn.BatchNorm1d(4096), torch.nn.Dropout(), torch.nn.Linear(4096, 4096)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(growth_interval=3)
    state = rankwarden.keep_state(model=model, optimizer=optimizer, scaler=scaler)
    for step in range(state.step, 30):
        if step == 7 * (ATTEMPT + 1) and sys.argv[1:]:
            os.kill(os.getpid(), signal.SIGKILL)
        {before_the_step}
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4096, device="cuda")).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        state.commit()
    note(hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())).hexdigest())
"""


@pytest.mark.parametrize(
    "before_the_step",
    ["pass", "model[3].weight.detach().mul_(0.99)"],
    ids=["only steps change the weights", "the script changes them too"],
)
def test_a_killed_run_ends_on_the_same_bits(lab, before_the_step):
    script = lab.script(SCRIPT.format(before_the_step=before_the_step))
    assert lab.run("--state-interval=off", script).status == 0
    job = lab.run("--state-interval=1", "--max-restarts=4", script, "crash")
    assert (job.status, job.result["kept_state"]["resumes"], lab.notes[1]) == (0, 4, lab.notes[0])
    assert job.result["kept_state"]["steps_lost"] <= 4
