"""Image and audio files, through the preprocessor beside the model."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from ...base.phrases import number
from ..fit import Note
from .library import present, pretrained, using_the_library

IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")


def preprocessor_files(root: Path) -> list[Path]:
    return present(root, "preprocessor_config.json", "processor_config.json")


class Signals:
    def __init__(self, root: Path, note: Note) -> None:
        self._root, self._note = root, note

    def read(self, path: Path, with_mask: bool) -> dict[str, Array]:
        """By the library's names, the main array first."""
        found = self._image(path) if path.suffix.lower() in IMAGES else self._audio(path, with_mask)
        return {name: np.asarray(x) for name, x in found.items()}

    @cached_property
    def _image_processor(self) -> Any:
        with using_the_library(f"load the image preprocessor in {self._root}", "Is it a model of images?"):
            # With torchvision installed, the default would resize a little differently.
            return pretrained("AutoImageProcessor", self._root, backend="pil")

    @cached_property
    def _extractor(self) -> Any:
        with using_the_library(f"load the audio preprocessor in {self._root}", "Is it a model of audio?"):
            return pretrained("AutoFeatureExtractor", self._root)

    def _image(self, path: Path) -> Any:
        processor = self._image_processor
        with using_the_library(f"read the image {path}", "Save it again, or leave it out."):
            from PIL import Image, ImageOps

            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip its values at 255
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return processor(images=upright.convert("RGB"), return_tensors="np")

    def _audio(self, path: Path, with_mask: bool) -> Any:
        extractor = self._extractor
        with using_the_library(f"read the audio {path}", "Save it as WAV, or leave it out."):
            import scipy.signal
            import soundfile

            channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
            if not len(channels):
                raise ValueError("it is empty")
            wanted = extractor.sampling_rate
            sound = scipy.signal.resample_poly(channels.mean(axis=1), wanted, rate)
            if len(sound) > (most := getattr(extractor, "n_samples", np.inf)):
                self._note(f"The model hears only the first {number(most / wanted)} s of {path}.")
            return extractor(sound, sampling_rate=wanted, return_attention_mask=with_mask, return_tensors="np")
