"""What runs in the Pythons under `rankwarden exec`. It hands each launch to `commands/served.py`."""

#: JSON: the fields of `Handover` in `runtime/exec/handover.py`.
EXEC_VARIABLE = "RANKWARDEN_EXEC"
#: Set for a torchrun whose line rankwarden could not read, so that torch's own parser gets its turn.
UNREAD_VARIABLE = "RANKWARDEN_EXEC_UNREAD"
#: What a served launch answers its caller if the original launcher is to run.
DECLINED = b"declined"
LEFT_ALONE = "rankwarden: warning: this launch is left to its own launcher: "
