"""From a job file to a Plan."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from . import document, placeholders
from . import values as v
from .build import DeviceCounter, make_plan, resolve_count
from .errors import PlanError
from .keys import flag_of, keys_of
from .model import Kind, OnFailure, Plan, Readiness, Role
from .settings import Settings
from .tables import JOB_KEYS, VERSION, ReadyTable, RoleTable, key_name, read_table

#: Adds to the settings what a scheduler, such as Slurm, says about the nodes.
Placer = Callable[[Settings], Settings]

MAX_ROLES = 256
_MESSAGE_END = 750
_ROLE_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)


def plan_file(
    path: str, overrides: Mapping[str, Any], count_devices: DeviceCounter, place: Placer = lambda settings: settings
) -> Plan:
    """`overrides` are the settings from the command line, which take precedence over the file's."""
    for name in overrides:
        if keys_of(Settings)[name].script_only:
            raise PlanError(f"{flag_of(name)} is about the script of `run`; a job file gives each role's command")
    try:
        return _plan(path, overrides, count_devices, place)
    except PlanError as error:
        raise PlanError(f"{path}: {_shortened(str(error))}") from None


def _shortened(message: str) -> str:
    """A message may quote a value of any length. The key comes first, and the advice last."""
    return message if len(message) <= 2 * _MESSAGE_END else f"{message[:_MESSAGE_END]} ... {message[-_MESSAGE_END:]}"


def _plan(path: str, overrides: Mapping[str, Any], count_devices: DeviceCounter, place: Placer) -> Plan:
    content = document.load(path)
    _check_version(content)
    given = read_table(content, JOB_KEYS, "")
    given.pop("version", None)
    tables = _role_tables(given.pop("roles", {}))
    folder = os.path.dirname(os.path.abspath(path))
    for name in ("run_dir", "log_dir", "state_dir"):
        if given.get(name):
            if placeholders.names_in(given[name]):
                raise PlanError(
                    f"{name}: placeholders are not expanded here. Give {flag_of(name)} on the command line."
                )
            given[name] = os.path.join(folder, os.path.expanduser(given[name]))
    settings = place(Settings(**{"label": True, **given, **overrides}))

    ranked = [name for name, table in tables.items() if table.kind == Kind.RANK]
    if not ranked:
        raise PlanError('roles: no role is of kind "rank", so the job could never complete. Add one.')
    if "nproc_per_node" in overrides and len(ranked) > 1:
        raise PlanError(f"--nproc-per-node could mean {' or '.join(ranked)}; set `count` in each role instead")
    for name in ranked:
        count = overrides.get("nproc_per_node") or tables[name].count or settings.nproc_per_node
        tables[name] = replace(tables[name], count=count)

    counts = {
        name: resolve_count(each.count or 1, count_devices, f"roles.{name}.count") for name, each in tables.items()
    }
    ranks = sum(counts[name] for name in ranked)
    roles = [_role(name, tables, counts[name], ranks, settings, folder) for name in tables]
    name = settings.name or os.path.splitext(os.path.basename(path))[0]
    return make_plan(name, settings, roles, _unexpanded(roles), folder)


def _check_version(content: Mapping[str, object]) -> None:
    """Runs first, because a newer file's keys would otherwise be reported as mistakes."""
    written = next((value for key, value in content.items() if key_name(key) == "version"), VERSION)
    try:
        version = v.integer(written, 1)
    except PlanError:
        raise PlanError(f"version: {v.expected(str(VERSION), written)}") from None
    if version > VERSION:
        raise PlanError(
            f"version: the file is version {version}, and this rankwarden reads {VERSION}. Upgrade rankwarden."
        )


def _role_tables(roles: object) -> dict[str, RoleTable]:
    if not isinstance(roles, dict) or not roles:
        raise PlanError('roles: give each role a table of its own, as in [roles.trainer] command = "python train.py"')
    if len(roles) > MAX_ROLES:
        raise PlanError(f"roles: there are {len(roles)}; the limit is {MAX_ROLES}. Use `count` for copies of one.")
    tables: dict[str, RoleTable] = {}
    for name, table in roles.items():
        if not _ROLE_NAME.fullmatch(name):
            raise PlanError(f"roles: {name!r} cannot name a role. Use up to 64 letters, digits, '_', '-' and '.'.")
        if name.lower() in map(str.lower, tables):
            raise PlanError(f"roles.{name}: another role's name differs only in letter case. Rename one.")
        tables[name] = RoleTable(**read_table(table, keys_of(RoleTable), f"roles.{name}."))
    return tables


def _role(name: str, tables: Mapping[str, RoleTable], count: int, ranks: int, settings: Settings, folder: str) -> Role:
    table, where = tables[name], f"roles.{name}"
    kind = Kind(table.kind)
    if not table.command:
        raise PlanError(f'{where}.command: every role needs one, as in command = "python train.py"')
    if table.per_rank and kind is not Kind.POOL:
        raise PlanError(f'{where}.per_rank: this is for roles of kind "pool". Set that kind, or use `count`.')
    if table.count and not isinstance(table.per_rank, bool):
        raise PlanError(f"{where}.per_rank: give either this or `count`, not both")
    if table.shield and table.stop_signal in (None, signal.SIGTERM):
        raise PlanError(f'{where}.shield: it keeps SIGTERM out, so the role needs another, as in stop_signal = "INT"')
    per_rank = count if table.per_rank is True else table.per_rank or None
    spelling = {other.lower(): other for other in tables}
    default_policy = OnFailure.RESTART_SELF if kind is Kind.SINK else OnFailure.RESTART_GROUP
    return Role(
        name=name,
        kind=kind,
        command=table.command,
        count=per_rank * ranks if per_rank else count,
        per_rank=per_rank,
        first_node_only=table.on == "first",
        script=_script_in(table.command),
        env=table.env,
        cwd=_working_folder(table.cwd, folder),
        ready=None if table.ready is None else _readiness(table.ready, f"{where}.ready"),
        after=tuple(spelling.get(other.strip().lower(), other) for other in table.after),
        stop_signal=table.stop_signal,
        grace=settings.grace if table.grace is None else table.grace,
        shield=table.shield,
        on_failure=OnFailure(table.on_failure or default_policy),
    )


def _unexpanded(roles: Sequence[Role]) -> list[str]:
    return [
        f"roles.{role.name}.command: no shell is run, so {word} is passed on as it is; ${{env.NAME}} gives a variable"
        for role in roles
        for word in role.command
        if re.fullmatch(r"(-[\w-]+=)?(~|\$[A-Z_]\w*)(/\S*)?", word)
    ]


def _script_in(command: Sequence[str]) -> str | None:
    is_python = re.fullmatch(r"python[0-9.]*", os.path.basename(command[0]))
    return next((word for word in command[1:] if word != "-u"), None) if is_python else None


def _working_folder(cwd: str, folder: str) -> str:
    """A path that starts with a placeholder is left as it is, since it may expand to an absolute path."""
    if cwd.startswith("${"):
        return cwd
    return os.path.normpath(os.path.join(placeholders.literal(folder), os.path.expanduser(cwd)))


def _readiness(written: object, where: str) -> Readiness:
    table = ReadyTable(**read_table(written, keys_of(ReadyTable), f"{where}."))
    checks = {name: target for name, target in asdict(table).items() if name != "timeout"}
    chosen = [name for name, target in checks.items() if target is not None]
    if len(chosen) != 1:
        raise PlanError(
            f"{where}: give exactly one of {', '.join(checks)}" + f", not {' and '.join(chosen)}" * bool(chosen)
        )
    target = checks[chosen[0]]
    return Readiness(chosen[0], {str: (target,), tuple: target, bool: ()}[type(target)], table.timeout)
