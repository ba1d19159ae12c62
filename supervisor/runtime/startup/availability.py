"""Whether this machine has what a job file names."""

import os
import shutil
from collections.abc import Iterator, Mapping

from ...plan import placeholders
from ...plan.model import Plan, Role


def missing_variables(plan: Plan, environ: Mapping[str, str]) -> Iterator[str]:
    for where, template in plan.templates():
        for name in placeholders.names_in(template):
            if name.startswith("env.") and name[4:] not in environ:
                yield f"{where}: the variable {name[4:]} is not set"


def missing_files(plan: Plan, environ: Mapping[str, str]) -> Iterator[str]:
    hooks, checks = plan.settings.hooks, plan.settings.preflight
    commands = [("preflight", each) for each in (checks.commands if checks else ())]
    for where, command in commands + [(key, hook.command) for key, hook in hooks.items()]:
        program = _fixed(command[0])
        if program and not shutil.which(os.path.join(plan.folder or "", program) if "/" in program else program):
            yield f"{where}: there is no program {program}"
    for role in plan.roles:
        cwd = _fixed(role.cwd or ".")
        if cwd is not None and not os.path.isdir(cwd):
            yield f"roles.{role.name}.cwd: there is no folder {cwd}"
        elif cwd is not None:
            yield from _missing_for(role, cwd, environ)


def _missing_for(role: Role, cwd: str, environ: Mapping[str, str]) -> Iterator[str]:
    program, path = _fixed(role.command[0]), _fixed(role.env.get("PATH", placeholders.literal(environ.get("PATH", ""))))
    if (
        program
        and path is not None
        and not shutil.which(os.path.join(cwd, program) if "/" in program else program, path=path)
    ):
        yield f"roles.{role.name}.command: there is no program {program}"
    for script in map(_fixed, role.command[1:2]):
        if script and script.endswith((".py", ".sh")) and not os.path.exists(os.path.join(cwd, script)):
            yield f"roles.{role.name}.command: there is no file {script} in {cwd}"


def _fixed(template: str) -> str | None:
    """The text, unless it is only known once the job runs."""
    return None if placeholders.names_in(template) else placeholders.expand(template, str)
