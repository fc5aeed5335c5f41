"""Load rows.npy into Milvus Lite, then time a search for each line of input. It imports nothing of ours."""

import json
import sys
from importlib.metadata import version
from time import perf_counter

import numpy as np

_INSERT_ROWS = 128  # at which pymilvus is fastest


def main() -> None:
    from pymilvus import DataType, MilvusClient

    rows, client = np.load("rows.npy"), MilvusClient("./milvus.db")
    schema, indexes = client.create_schema(), client.prepare_index_params()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("bits", DataType.BINARY_VECTOR, dim=8 * rows.shape[1])
    indexes.add_index("bits", index_type="BIN_FLAT", metric_type="HAMMING")
    client.create_collection("gallery", schema=schema, index_params=indexes)
    began = perf_counter()
    for first in range(0, len(rows), _INSERT_ROWS):
        chunk = enumerate(rows[first : first + _INSERT_ROWS], first)
        client.insert("gallery", [{"id": number, "bits": row.tobytes()} for number, row in chunk])
    print(json.dumps([version("milvus-lite"), perf_counter() - began]), flush=True)
    for line in sys.stdin:
        text, k, parameters = json.loads(line)
        probe, options = bytes.fromhex(text), {"metric_type": "HAMMING", "params": parameters}
        began = perf_counter()
        (hits,) = client.search("gallery", [probe], limit=k, search_params=options)
        print(
            json.dumps([perf_counter() - began, [[hit["id"], hit["distance"]] for hit in hits]]), flush=True
        )
    client.close()


if __name__ == "__main__":
    main()
