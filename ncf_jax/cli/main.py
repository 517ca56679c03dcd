"""The `ncf` command: results to stdout, progress and warnings to stderr, and a user's mistake exits with 2."""

import json
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ncf_jax import console
from ncf_jax.cli import compiled, parser
from ncf_jax.errors import NcfError, NcfWarning


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        flags = vars(parser.build().parse_args(arguments))
        with warnings.catch_warnings(), console.silenced(flags.pop("quiet", False)):
            warnings.simplefilter("always", NcfWarning)
            warnings.showwarning = _show_warning
            _run(flags.pop("command"), flags.pop("json", False), flags)
    except NcfError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("error: Memory ran out. Nothing stored was harmed. Free some, and try again.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain on flushing at exit.
        _discard(sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RuntimeError, ValueError) as error:
        if not re.search(r"Gloo|NCCL", str(error)):
            raise
        cause = str(error).partition("\n")[0]
        print(
            f"error: Lost another process ({cause}). Start all again: a run resumes.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # JAX would wait for that process before leaving
    return 0


def _run(name: str, as_json: bool, flags: dict[str, Any]) -> None:
    from ncf_jax.cli import commands

    compiled.keep()
    if "coordinator" in flags and sys.stdout is sys.__stdout__:
        # Gloo reports each connection on the C library's stdout, where only results belong.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        _discard(1)
    result = getattr(commands, name)(**flags, **({"as_json": as_json} if name == "recommend" else {}))
    if console.is_primary() and (as_json or result.text):
        print(json.dumps(result.json) if as_json else result.text, flush=True)


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not compiled.mend(str(message)) and console.is_primary():
        print(f"warning: {message}", file=sys.stderr, flush=True)
