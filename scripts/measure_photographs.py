"""Time a batch of photographs against the bare detector and recogniser, on one core and on two.

Usage: python scripts/measure_photographs.py MODEL_FOLDER PHOTOGRAPHS_FOLDER
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from veildex import FaceModel
from veildex.files import Layout
from veildex.files.photographs import list_photographs
from veildex_tools.cli import photographs
from veildex_tools.cli.unusable import Unusable

LANDMARKS = np.array([[38.29, 51.70], [73.53, 51.50], [56.03, 71.74], [41.55, 92.37], [70.73, 92.20]])


def bare(model: str, folder: str) -> Callable[[], object]:
    cv2.setNumThreads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    recogniser = onnxruntime.InferenceSession(Path(model, "recogniser.onnx"), options)
    detector = cv2.FaceDetectorYN.create(f"{model}/detector.onnx", "", (64, 64), 0.7)

    def embed(file: Path) -> object:
        pixels = cv2.imread(str(file))
        detector.setInputSize(pixels.shape[1::-1])
        face = max(detector.detect(pixels)[1], key=lambda row: row[2] * row[3])
        matrix, _ = cv2.estimateAffinePartial2D(face[4:14].reshape(5, 2), LANDMARKS)
        blob = cv2.dnn.blobFromImage(cv2.warpAffine(pixels, matrix, (112, 112)), 1 / 128, swapRB=True)
        return recogniser.run(None, {recogniser.get_inputs()[0].name: blob})

    return lambda: list(map(embed, list_photographs([folder]).photographs))


def ours(model: str, folder: str) -> Callable[[], object]:
    files, face_model = list_photographs([folder]).photographs, FaceModel.load(model)
    return lambda: photographs.read(files, Layout(probes=True), face_model, "largest", Unusable())


def main(model: str, folder: str, pipeline: str = "") -> None:
    if pipeline:
        run = {"bare": bare, "veildex": ours}[pipeline](model, folder)
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        run()
        print(f"{time.perf_counter() - wall_s:.2f} s, of CPU {time.process_time() - cpu_s:.2f} s")
        return
    cores = sorted(os.sched_getaffinity(0))
    for pipeline, count in (("bare", 1), ("veildex", 1), ("veildex", 2)):
        os.sched_setaffinity(0, cores[:count])  # A new process sizes its pool of threads by this.
        print(f"{pipeline}, cores {count}: ", end="", flush=True)
        subprocess.run([sys.executable, __file__, model, folder, pipeline], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
