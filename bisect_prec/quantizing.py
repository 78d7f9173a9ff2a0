"""What the scripts that `fix` prints import."""

from .repair.quantize.quantizer import calibration_data, prepared

__all__ = ["calibration_data", "prepared"]
