"""`dlrover-run`. DLRover 0.6.1 leaves out an argument that torch has since added, so that gets a default."""

from dlrover.trainer.torch.elastic_run import main
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

SubprocessHandler.__init__.__defaults__ = (None,)
main()
