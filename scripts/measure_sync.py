"""Time `veildex sync` with 1% of a roster changed, against reading and protecting its file.

python scripts/measure_sync.py [SUBJECTS]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DIMENSION, GROUP_ROWS = 512, 50_000
DETAILS = {
    "no details": [],
    "a group": ["--group-column", "site"],
    "a group and a badge number": ["--group-column", "site", "--attribute-column", "badge"],
}
READ_AND_PROTECT = """
import sys, veildex
from veildex.files import Layout, read_batches
protector = veildex.Protector(veildex.Key.load("key"), dimension=512)
columns = dict(zip(("group_columns", "attribute_columns"), sys.argv[2::2]))
for batch in read_batches("tuesday.parquet", Layout(subject_column="subject", **columns)):
    protector.protect(batch.values)
"""


def write(path: Path, subjects: int, *, changed: bool) -> None:
    """Of each 400 subjects one leaves, one joins, one has a new photograph and one moves."""
    writer = None
    for first in range(0, subjects, GROUP_ROWS):
        random, numbers = np.random.default_rng(first), np.arange(first, min(first + GROUP_ROWS, subjects))
        faces, sites = random.standard_normal((len(numbers), DIMENSION), np.float32), numbers % 20
        if changed:
            faces[0::400] = random.standard_normal(faces[0::400].shape)
            numbers[0::400] += subjects
            faces[1::400] += 0.5 * random.standard_normal(faces[1::400].shape)
            sites[2::400] += 1
        table = pa.table(
            {
                "subject": [f"person-{number}" for number in numbers],
                "site": [f"site-{site}" for site in sites],
                "badge": [f"B{number}" for number in numbers],
                "embedding": pa.FixedSizeListArray.from_arrays(faces.ravel(), DIMENSION),
            }
        )
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False, compression="none")
        writer.write_table(table)
    assert writer
    writer.close()


def seconds(folder: Path, arguments: Sequence[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main(subjects: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, veildex = Path(name), ["-m", "veildex"]
        write(folder / "monday.parquet", subjects, changed=False)
        write(folder / "tuesday.parquet", subjects, changed=True)
        seconds(folder, [*veildex, "key", "new", "key"])
        for number, (title, details) in enumerate(DETAILS.items()):
            options = ["--key", "key", "--data", f"data{number}", "--subject-column", "subject", *details]
            create = ["--create", "--cosine-similarity", "0.5"]
            seconds(folder, [*veildex, "enrol", "staff", "monday.parquet", *create, *options])
            floor = seconds(folder, ["-c", READ_AND_PROTECT, *details])
            sync = seconds(folder, [*veildex, "sync", "staff", "tuesday.parquet", "-y", *options])
            print(f"{title}: {sync:.1f} s, against {floor:.1f} s: {sync / floor:.2f}x", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
