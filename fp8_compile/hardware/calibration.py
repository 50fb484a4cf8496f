"""The file of timed rates, which take the place of the speed model's presets."""

import dataclasses
import json
import os
from pathlib import Path

from fp8_compile.errors import ConfigError
from fp8_compile.files import write_json
from fp8_compile.hardware.roofline import PRESETS, RATES, Roofline, name_of
from fp8_compile.hardware.targets import TARGETS, Target

CALIBRATION_VERSION = 1


def roofline_for(target: Target) -> Roofline:
    """The target's preset, or that of its architecture, with any rates that were timed for it."""
    name = name_of(target)
    similar = next((each.name for each in TARGETS.values() if each.arch == target.arch), "h100")
    preset, timed = PRESETS.get(name) or PRESETS[similar], _calibrations().get(name)
    return dataclasses.replace(timed, gemms=preset.gemms) if timed else preset


def calibration_file() -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    return Path(os.environ.get("FP8_COMPILE_CALIBRATION") or home / "fp8_compile/calibration.json")


def _calibrations() -> dict[str, Roofline]:
    path = calibration_file()
    if not os.path.isfile(path):
        return {}
    try:
        data = json.loads(path.read_bytes())
        version = data["version"]
        if version != CALIBRATION_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this release reads version "
                f"{CALIBRATION_VERSION}. Upgrade fp8_compile, or delete the file."
            )
        found = {each["name"]: Roofline(**each) for each in data["devices"]}
        if not all(getattr(each, rate) > 0 for each in found.values() for rate in RATES):
            raise ValueError("every rate must be positive")
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"{path} is not a calibration ({error!r}). Delete it, and run fp8-compile calibrate."
        ) from error
    return found


def save_calibration(roofline: Roofline) -> Path:
    """Write one device's rates to the calibration file, and return its path. Others' stay."""
    path, devices = calibration_file(), _calibrations() | {roofline.name: roofline}
    data = {
        "version": CALIBRATION_VERSION,
        "devices": [each.rates() for each in devices.values()],
    }
    write_json(path, data)
    return path
