"""OpenCV, or a plain message where its usual wheel cannot load. Every module takes it from here."""

import sys

try:
    import cv2
except ImportError as error:
    print(
        f"error: OpenCV cannot be imported: {error}\n"
        "Install its libraries (Debian: apt install libgl1 libglib2.0-0), or do without the window: "
        "pip uninstall -y opencv-python && pip install opencv-python-headless",
        file=sys.stderr,
    )
    raise SystemExit(2) from None

__all__ = ["cv2"]
