"""Horovod under mpirun, which is the role's one command. The probe finds the ranks inside it."""

from .base import Framework

FRAMEWORK = Framework(
    # mpirun gives the ranks their variables.
    world=(),
    environment=lambda plan, seat, inherited: {},
    inner_rank_variables=("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"),
    peer_gone=("Horovod has been shut down", "HorovodInternalError"),
    collective_frame=r"horovod/\w+/mpi_ops\.py:",
    futile_frame=r"horovod/common/basics\.py:shutdown$",
)
