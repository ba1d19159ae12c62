"""Private APIs of PyTorch. These modules never import it: they use the copy that the script has loaded.

This file has the only part that every process loads: the functions that show a save or a training step.
"""

#: Module and function. Every save of that module calls one of these.
INNER_SAVE_FUNCTIONS = (
    ("torch.serialization", "_save"),
    ("torch.serialization", "_legacy_save"),
    ("torch.distributed.checkpoint.state_dict_saver", "_stateful_to_state_dict"),
)

CHECKPOINT_FOLDER = "/torch/distributed/checkpoint/"
#: By a function's name, parts of the paths of the files that define it.
SAVE_FRAMES = {"save_wrapper": (CHECKPOINT_FOLDER,), "_execute_save_impl": (CHECKPOINT_FOLDER,)}
STEP_FRAMES = {
    "_call_impl": ("/torch/nn/modules/module.py",),
    # Older torch calls it `_fn`, as it does the wrapper around an optimizer's `state_dict`, which is no step.
    "compile_wrapper": ("/torch/_dynamo/eval_frame.py",),
    "wrapper": ("/torch/optim/optimizer.py",),
    "_get_iterator": ("/torch/utils/data/dataloader.py",),
}
