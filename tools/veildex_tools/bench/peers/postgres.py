"""pgvector, in a PostgreSQL of our own on loopback, with its durability left on."""

import os
import secrets
import shutil
import socket
import subprocess
from functools import partial
from typing import Any

import numpy as np

from veildex import Templates
from veildex_tools.bench.methods import Found, K, Method
from veildex_tools.bench.peers import MissingPeerError, Peer
from veildex_tools.bench.stage import Stage
from veildex_tools.bench.timing import Timed, timed
from veildex_tools.bench.workload import Workload

_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_COPY_CHUNK_BYTES = 1 << 17


class Postgres:
    def __init__(self, stage: Stage, work: Workload) -> None:
        import psycopg

        self._work, self._bits = work, work.format.bits
        try:
            options = self._start(stage)
        except (OSError, LookupError, MissingPeerError) as error:  # "nobody" may be unable to run it.
            raise MissingPeerError(f"cannot start PostgreSQL: {error}") from None
        self.connection: Any = stage.enter_context(psycopg.connect(**options, autocommit=True))
        try:
            self.execute("CREATE EXTENSION vector")
        except psycopg.Error:
            raise MissingPeerError("PostgreSQL has no extension 'vector'") from None
        ((vector,),) = self.execute("SELECT extversion FROM pg_extension WHERE extname = 'vector'")
        self.version = f"{vector}, PostgreSQL {self.connection.info.parameter_status('server_version')}"

    @staticmethod
    def _start(stage: Stage) -> dict[str, Any]:
        if not (control := shutil.which("pg_ctl", path=stage.settings.postgres_bin)):
            raise MissingPeerError("found no pg_ctl; give --postgres-bin")
        control, home, password = os.path.realpath(control), stage.folder(), secrets.token_hex()
        (home / "password").write_text(password)
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if user:
            for path in home, home / "password":
                shutil.chown(path, user)

        def run(*arguments: str) -> None:
            # With `user=` Python would fork, and gRPC's threads can crash the child before it starts.
            as_user = ["setpriv", f"--reuid={user}"] if user else []
            command = [*as_user, control, "-D", "data", "-s", *arguments]
            done = subprocess.run(command, cwd=home, capture_output=True, text=True)
            if done.returncode:
                raise MissingPeerError(f"pg_ctl {arguments[0]} failed: {done.stderr.strip()}")

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        run("init", "-o", "-U bench --pwfile password -A scram-sha-256 --locale C -E UTF8 --no-sync")
        tuning = "-c shared_buffers=2GB -c max_wal_size=16GB -c maintenance_work_mem=1GB -c jit=off"
        run("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' {tuning}")
        stage.callback(run, "stop", "-m", "immediate")
        return {
            "host": "127.0.0.1",
            "port": port,
            "user": "bench",
            "password": password,
            "dbname": "postgres",
        }

    def execute(self, statement: str, *values: object) -> Any:
        cursor = self.connection.execute(statement, values, prepare=bool(values))
        return cursor.fetchall() if cursor.description else None

    def copy(self) -> Timed:
        """Load a new table, and then index it by subject. Encoding the rows is not counted."""
        subjects, rows = np.array(self._work.subjects(), bytes), self._work.templates.bits
        fields: Any = [(">i2", 2), (">i4", subjects.itemsize), (subjects.dtype, subjects)]
        fields += [(">i4", 4 + rows.shape[1]), (">i4", self._bits), (("u1", rows.shape[1]), rows)]
        records = np.empty(len(rows), [("", kind) for kind, _ in fields])
        for place, (_, values) in enumerate(fields):
            records[f"f{place}"] = values
        data = memoryview(_COPY_HEADER + records.tobytes() + b"\xff\xff")
        self.execute("DROP TABLE IF EXISTS gallery")
        self.execute(f"CREATE TABLE gallery (subject text, bits bit({self._bits}))")

        def send() -> None:
            with self.connection.cursor().copy("COPY gallery FROM STDIN (FORMAT binary)") as copy:
                for first in range(0, len(data), _COPY_CHUNK_BYTES):
                    copy.write(data[first : first + _COPY_CHUNK_BYTES])
            self.execute("CREATE INDEX ON gallery (subject)")

        taken = timed(send)
        self.execute("VACUUM ANALYZE gallery")  # Or these would run beside whatever is timed next.
        self.execute("CHECKPOINT")
        return taken

    def calls(self, threshold: int | None, batch: int, threads: int) -> list[Method]:
        if batch > 1 or threshold is None:
            return []
        self.execute(f"SET max_parallel_workers_per_gather = {threads - 1}")
        select = f"SELECT subject, bits <~> %s::bit({self._bits}) AS distance FROM gallery"
        statements = {
            "WHERE": f"SELECT * FROM ({select}) AS every WHERE distance <= {threshold}",
            "ORDER BY": f"{select} ORDER BY distance LIMIT {K}",
        }

        def text(probe: Templates) -> str:
            return "".join(map(str, np.unpackbits(probe.bits, count=self._bits).tolist()))

        def read(rows: list[tuple[str, float]]) -> list[Found]:
            return [Found([subject for subject, distance in rows if distance <= threshold])]

        return [
            Method("pgvector", way, partial(self.execute, statement), read, text)
            for way, statement in statements.items()
        ]


def load(name: str, stage: Stage, work: Workload) -> list[Peer]:
    postgres = Postgres(stage, work)
    seconds = postgres.copy().seconds
    ((size,),) = postgres.execute("SELECT pg_total_relation_size('gallery')")
    return [Peer("pgvector", postgres.version, seconds, size, postgres.calls)]
