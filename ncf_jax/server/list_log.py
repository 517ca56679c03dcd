"""The record of what was shown, as JSON Lines."""

import fcntl
import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import Counter
from pydantic import BaseModel

from ncf_jax import files
from ncf_jax.errors import StorageError, warn
from ncf_jax.server.answers import Answers, Json, Method

_START = b'{"time": '
_LONG_FIELDS = ("history", "allow", "exclude")


class ListLog:
    """The file is opened for each line, so it may be renamed at any time, and several services may share it."""

    def __init__(self, path: Path, lost: Counter) -> None:
        self._path, self._lost, self._is_failing = path, lost, False
        with files.writing(path), path.open("a+b", buffering=0) as file:
            if path.is_file() and not _START.startswith(os.pread(file.fileno(), len(_START), 0)):
                raise StorageError(f"{path} is not a log of lists. Give --log-lists another file.")

    def record(self, method: Method, answers: Answers, query: BaseModel) -> Json:
        """Gives the method's answer, whether or not its line can be written."""
        answer = method(answers, query)
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "route": method.__name__,
            **{name: answer[name] for name in ("id", "source", "run")},
            "run_id": answers.run.id,
            **query.model_dump(include={"user", "item"}),
            "items": [row["item"] for row in answer["items"]],
            "request": query.model_dump(exclude_unset=True, exclude={"user", "item", *_LONG_FIELDS}),
        }
        try:
            self._write(f"{json.dumps(line)}\n".encode())
            self._is_failing = False
        except OSError as error:
            self._lost.inc()
            if not self._is_failing:
                self._is_failing = True
                with suppress(OSError):  # stderr may go to the same disk
                    warn(f"Lists are not logged until {self._path} can be written again: {error.strerror}.")
        return answer

    def _write(self, line: bytes) -> None:
        """Whole or not at all, since half a line would spoil the next."""
        with self._path.open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise
