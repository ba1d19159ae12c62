"""The headings under which `--help` lists commands and options, with the common ones first."""

from collections.abc import Mapping

import click

COMMANDS = {
    "Start a job": "run exec up slurm",
    "Look at a job": "ls status logs stacks report",
    "Control a job": "wait stop restart signal",
    "Work with job files": "check systemd-unit schema",
}
OPTIONS = {
    "Common options": "nproc_per_node max_restarts keep_state grace hang_timeout on_event name run_dir detach help",
    "Slurm": "srun_args warning_signal max_requeues",
    "The script": "module no_python run_path framework role numa_binding virtual_local_rank",
    "Several nodes": "nnodes node_rank master_addr master_port rdzv_backend rdzv_endpoint rdzv_id rdzv_conf"
    " standalone local_addr node_timeout on_node_stop",
    "Losing no steps (with --keep-state, or keep_state() in the script)": "state_dir state_interval state_copies",
    "Failures and hangs": "fatal_exit_codes fatal_status max_backoff preflight start_timeout hang_warning exit_timeout",
    "Stopping": "shutdown_timeout stop_deadline signals_to_handle kill_timeout on_finish keep_shm",
    "Output and metrics": "label log_format metrics_port log_max_size log_backups log_attempts log_dir redirects tee"
    " local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters event_log_handler",
    "How processes start": "start preload loader_start probe ranks_store cgroup",
    "Accepted from torchrun, and ignored": "monitor_interval start_method logs_specs",
}
LEFT_OVER = "Other"


def write_sections(
    formatter: click.HelpFormatter, sections: Mapping[str, str], rows: Mapping[str, tuple[str, str]]
) -> None:
    """`sections` has the names of each heading's rows."""
    left = dict(rows)
    for heading, names in {**sections, LEFT_OVER: " ".join(rows)}.items():
        if listed := [left.pop(name) for name in names.split() if name in left]:
            with formatter.section(heading):
                formatter.write_dl(listed, col_max=26)
