"""The options of `run` and `up`. They are generated from `Settings`, and accept every spelling that torchrun does."""

from collections.abc import Collection, Iterator
from typing import Any

import click

from ..plan.keys import Key, flag_of, keys_of
from ..plan.settings import Settings
from ..plan.values import SWITCH
from .help_sections import OPTIONS, write_sections

SCRIPT_ONLY = [name for name, key in keys_of(Settings).items() if key.script_only]
SLURM_ONLY = ["warning_signal", "max_requeues"]


class JobCommand(click.Command):
    """Passes each setting to its callback as typed, or as None. `plan.settings.read_flags` parses them."""

    def __init__(self, *args: Any, unlisted: Collection[str] = (), **kwargs: Any) -> None:
        """`unlisted` settings are left out of the help. They are still parsed, so that an error can say why."""
        super().__init__(*args, **kwargs)
        self._unlisted = unlisted
        self._keys = {flag_of(name): key for name, key in keys_of(Settings).items()}
        self.params += [_option(flag, key) for flag, key in self._keys.items()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._normalized(ctx, iter(args))))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {
            max(param.opts, key=len).removeprefix("--").replace("-", "_"): param.get_help_record(ctx)
            for param in self.get_params(ctx)
            if isinstance(param, click.Option)
        }
        listed = {name: row for name, row in rows.items() if row and name not in self._unlisted}
        write_sections(formatter, OPTIONS, listed)
        formatter.write_paragraph()
        formatter.write_text("A TIME is a number of seconds, or text such as 500ms, 2min or 1h30m.")

    def _normalized(self, ctx: click.Context, words: Iterator[str]) -> Iterator[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts + option.secondary_opts}
        for word in words:
            is_option = word.startswith("-") and word != "-"
            if word == "--" or not (is_option or ctx.allow_interspersed_args):
                yield word
                yield from words
                return
            flag, equals, value = word.partition("=")
            if flag.startswith("--"):
                flag = self._resolve(ctx, flag.replace("_", "-"), takes_value)
                word = flag + equals + value
            elif equals and takes_value.get(flag):
                word = flag + value
            yield word
            if takes_value.get(word) and (given := next(words, None)) is not None:
                yield given

    def _resolve(self, ctx: click.Context, flag: str, known: dict[str, bool]) -> str:
        if flag in known or ctx.resilient_parsing:
            return flag
        # Match prefixes only against torchrun's flags, so that a new option of ours never changes what a prefix means.
        candidates = [*(name for name, key in self._keys.items() if key.torchrun), "--help"]
        matches = [name for name in candidates if name.startswith(flag)]
        if len(matches) > 1:
            raise click.UsageError(f"{flag} could mean {' or '.join(matches)}", ctx)
        return matches[0] if matches else flag


def _option(flag: str, key: Key) -> click.Option:
    short = [key.short_flag] if key.short_flag else []
    if key.reader is not SWITCH:
        return click.Option([flag, *short], metavar=key.reader.metavar, help=key.help)
    spelling = flag if key.torchrun else f"{flag}/--no-{flag[2:]}"
    return click.Option([spelling, *short], is_flag=True, default=None, help=key.help)
