"""A unit file for one job. `systemd/rankwarden@.service` is its counterpart for any job."""

import os
import re
from collections.abc import Mapping, Sequence

from ...plan.model import Plan

# Bad input, and a program that cannot be started.
_NEVER_RESTARTED = (2, 126, 127)

_UNIT = """\
[Unit]
Description=rankwarden job {name}
{network}StartLimitIntervalSec=1h
StartLimitBurst=5

[Service]
Type=notify
ExecStart={command}
{settings}SyslogIdentifier=rankwarden
# Only rankwarden gets SIGTERM, and it stops the job in order. It extends the start and stop
# timeouts for as long as a readiness timeout or a grace is running.
KillMode=mixed
Delegate=yes
OOMPolicy=continue
WatchdogSec=120
Restart=on-failure
RestartSec=5
RestartPreventExitStatus={final_codes}
TasksMax=infinity
LimitMEMLOCK=infinity

[Install]
WantedBy={target}
"""


def unit_file(
    plan: Plan, command: Sequence[str], environment: Mapping[str, str], user: str | None, user_manager: bool
) -> str:
    settings = [f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()]
    if user:
        settings.append(f"User={user.replace('%', '%%')}")
    if re.search(r"[^\w/.+@ %-]", command[0], re.ASCII):
        # systemd refuses such characters in a program's path, though not in an argument.
        command = ["/bin/sh", "-c", 'exec "$@"', "sh", *command]
    return _UNIT.format(
        name=re.sub(r"[\x00-\x1f\x7f\\\ud800-\udfff]", " ", plan.name).replace("%", "%%").strip(),
        network="" if user_manager else "Wants=network-online.target\nAfter=network-online.target\n",
        command=" ".join(_quoted(word.replace("$", "$$")) for word in command),
        settings="".join(f"{line}\n" for line in settings),
        final_codes=" ".join(
            map(str, sorted({*_NEVER_RESTARTED, *plan.settings.fatal_exit_codes, plan.settings.fatal_status or 2}))
        ),
        target="default.target" if user_manager else "multi-user.target",
    )


def _quoted(text: str) -> str:
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w/.:=+@-]+", text, re.ASCII):
        return text
    text = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + re.sub(r"[\x00-\x1f\x7f\udc80-\udcff]", lambda odd: f"\\x{os.fsencode(odd[0]).hex()}", text) + '"'
