"""What `keep_state` does with torch's objects."""

import pytest
from safetensors import safe_open

pytestmark = pytest.mark.usefixtures("warm")
TWICE = ("--state-interval=1", "--max-restarts=1")


def test_every_kind_of_value_comes_back_in_place_and_the_file_opens_without_us(lab):
    script = lab.torch_script("""
        import collections, numpy, rankwarden
        torch.manual_seed(ATTEMPT)
        def make(n):
            kinds = torch.bfloat16, torch.int8, torch.cfloat
            return {
                "tensors": [torch.arange(6).reshape(2, 3).to(kind) * n for kind in kinds],
                "odd": (torch.tensor(1.5 * n), torch.empty(0, 2), torch.arange(8.0)[::2] * n, torch.tensor([True])),
                "plain": {1: None, (2, "x"): {n}, "inf": float("inf"), "bytes": b"abc" * n, "text": "\\udc80é" * n},
                "numpy": [numpy.arange(3) * n, numpy.float32(n), numpy.array(["ab"])],
                "more": [collections.Counter("a" * n), collections.deque([n], 3), range(n), torch.Size([n])],
            }
        things, weights, own = make(1), torch.zeros(3, requires_grad=True), torch.Generator()
        tied = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5, bias=False))
        tied[1].weight = tied[0].weight
        first = things["tensors"][0]
        state = rankwarden.keep_state(things=things, weights=weights, models={"tied": tied}, own=own, scaler=None)
        if not state.restored:
            things.update(make(2)); weights.data += 7; own.manual_seed(5)
            state.commit()
        note(ascii((things, weights, tied[1].weight.sum(), torch.rand(1, generator=own), torch.rand(1))).split())
        assert not state.restored or things["tensors"][0] is first
        sys.exit(1)
    """)
    job = lab.run(*TWICE, "--state-dir=kept", script)
    assert (job.culprit["cause"], job.result["kept_state"]["resumes"], lab.notes[0]) == ("exit", 1, lab.notes[1])
    with safe_open(next(lab.folder.glob("kept/*/*")), "numpy") as file:
        assert (file.get_tensor("weights").tolist(), file.metadata()["version"]) == ([7] * 3, "1")
        assert [name for name in file.keys() if "tied" in name] == ["models.tied.0.weight"]  # noqa: SIM118


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            "model = torch.nn.Linear(3, 2 + ATTEMPT * RANK)",
            "model.weight was float32 [2, 3], and is float32 [3, 3] now",
        ),
        ("poison = RANK", "model.weight holds NaNs"),
        ("Picky.refuses = RANK", "picky cannot load it: no"),
    ],
    ids=["shape", "NaN", "load fails"],
)
def test_if_one_rank_cannot_resume_none_does_and_nothing_has_changed(lab, change, reason):
    script = lab.torch_script(f"""
        import rankwarden
        class Picky:
            refuses, count = False, 0
            def state_dict(self):
                return self.count
            def load_state_dict(self, count):
                self.count = count
                assert not (self.refuses and count), "no"
        model, poison, best = torch.nn.Linear(3, 2), False, torch.tensor(float("nan"))
        {change}
        picky, extra = Picky(), {{"count": torch.zeros(1)}}
        summary = lambda: (model.weight.tolist(), picky.count, extra["count"].item(), torch.get_rng_state().tolist())
        before = summary()
        state = rankwarden.keep_state(best=best, extra=extra, model=model, picky=picky)
        note((state.step, summary() == before))
        model.weight.data += float("nan") if poison else 1
        picky.count += 1; extra["count"] += 1
        state.commit()
        mark(f"done{{RANK}}"); await_mark("done0", "done1")
        sys.exit(ATTEMPT == 0)
    """)
    job = lab.run(*TWICE, "--nproc-per-node=2", script)
    assert (job.status, lab.notes, job.stderr.count(reason)) == (0, ["(0, True)"] * 4, 1)


def test_gradients_that_are_being_accumulated_and_the_layout_of_an_optimizers_state_are_kept(lab):
    script = lab.torch_script("""
        import rankwarden
        torch.manual_seed(0)
        model = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters())
        state = rankwarden.keep_state(model=model, optimizer=optimizer)
        for step in range(state.step, 9):
            model(torch.randn(1, 2, 3, 3)).square().sum().backward()
            if step % 3 == 2:
                optimizer.step(); optimizer.zero_grad()
            (step, ATTEMPT) == (8, 0) or state.commit()
        note((state.restored, model.weight.tolist(), optimizer.state[model.weight]["exp_avg"].stride()))
        sys.exit(ATTEMPT == 0)
    """)
    assert lab.run(*TWICE, script).status == 0
    assert lab.notes[1] == lab.notes[0].replace("False", "True")


def test_a_state_dict_with_a_collective_is_not_kept(lab):
    script = lab.torch_script("""
        import rankwarden
        join()
        gathering = type("Gathering", (), {"state_dict": lambda _: dist.barrier(), "load_state_dict": print})()
        rankwarden.keep_state(gathering=gathering).commit()
    """)
    job = lab.run("--nproc-per-node=2", script)
    assert (job.status, job.stderr.count("calls a collective")) == (0, 1)


def test_a_loader_goes_on_in_the_order_of_its_samplers_epoch(lab):
    script = lab.torch_script("""
        import rankwarden
        from torchdata.stateful_dataloader import StatefulDataLoader
        sampler, place = torch.utils.data.DistributedSampler(range(9), 1, 0), {"epoch": 0}
        loader = StatefulDataLoader(range(9), 3, sampler=sampler)
        state = rankwarden.keep_state(loader=loader, place=place)
        for place["epoch"] in range(place["epoch"], 2):
            sampler.set_epoch(place["epoch"])
            for batch in loader:
                note(batch.tolist())
                state.step == 4 or state.commit()
        sys.exit(ATTEMPT == 0)
    """)
    assert lab.run(*TWICE, script).status == 0
    assert lab.notes[6:] == lab.notes[4:6]


def test_keeping_a_loader_that_is_not_in_use_yet_draws_no_random_number(lab):
    script = lab.torch_script("""
        import rankwarden
        from torchdata.stateful_dataloader import StatefulDataLoader
        torch.manual_seed(0)
        state = rankwarden.keep_state(later=(loader := StatefulDataLoader(range(9), 9, shuffle=True)))
        before = torch.get_rng_state()
        state.restored or state.commit()
        note((torch.equal(before, torch.get_rng_state()), list(loader), torch.rand(1)))
        sys.exit(ATTEMPT == 0)
    """)
    assert lab.run(*TWICE, script).result["kept_state"]["resumes"] == 1
    assert lab.notes[0].startswith("(True") and lab.notes[1] == lab.notes[0]
