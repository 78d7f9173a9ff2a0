"""What the scripts that `fix` writes import."""

from .repair.quantize.script import calibration_data, prepared, quantize_in_blocks

__all__ = ["calibration_data", "prepared", "quantize_in_blocks"]
