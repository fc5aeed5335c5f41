"""Settings of the whole process, which our programs make and the library leaves to its caller."""

import warnings


def prepare_for_photographs() -> None:
    """For a program that reads a photograph on each of its threads, and names the unusable ones itself."""
    import cv2

    cv2.setNumThreads(1)  # Its own threads would compete with ours.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of huge images and odd tags, and naming no file
