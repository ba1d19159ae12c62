"""The calls that kept state makes of CUDA, with stand-ins. Nothing here shows that CUDA takes them well."""

import pytest

pytestmark = pytest.mark.usefixtures("warm")


def test_a_graph_capture_a_failed_pin_and_the_first_gpu_are_left_alone(lab):
    script = lab.torch_script("""
        from unittest import mock
        from rankwarden.inside.state.arrays import Array
        from rankwarden.inside.state.contents import Contents
        from rankwarden.inside.state.copying import Copier
        from rankwarden.inside.state.parts import Optimizer

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        contents = Contents({"optimizer": Optimizer(optimizer)})
        contents.before_step = lambda: note("waited")
        optimizer.step()
        with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True):
            optimizer.step()

        found = [Array("a", "U8", (1,), 1, 1, mock.Mock(is_cuda=True, device="cuda:3"))]
        with mock.patch.object(torch, "cuda") as cuda, mock.patch.object(torch, "ones"):
            cuda.cudart().cudaHostRegister.return_value = 1
            copier = Copier()
            for _ in range(2):
                copier.pin(copier, memoryview(bytearray(1)), found)
            copier.unpin(copier)
        runtime = cuda.cudart()
        note((cuda.device.call_args.args, runtime.cudaHostRegister.call_count, runtime.cudaHostUnregister.call_count))
    """)
    assert (lab.run(script).status, lab.notes) == (0, ["waited", "(('cuda:3',), 1, 0)"])
