"""bisect-prec measure --provider NAME -o FILE.json"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..settings import Settings
from .help import command
from .options import path_option, with_settings

if TYPE_CHECKING:
    from ..backends.targets.target import Target


@command
@with_settings("provider", "provider_options")
@path_option("-o", "--output", metavar="FILE.json", help="The target to write.", required=True)
def measure(settings: Settings, output: Path) -> None:
    """Find out what a provider's float16 kernels do inside, and write that as a file for --target."""
    from ..backends.provider.deployment import Deployment
    from ..backends.targets import measuring, probes
    from ..backends.targets.device import Device
    from ..base.files import check_writable, write_atomically
    from ..views.findings import Paragraph
    from .console import Terminal

    if not settings.provider:
        raise InputError("Say which kernels to measure, such as --provider WebGPU.")
    check_writable([output], [])
    device = Device(Deployment.choose(settings.provider, settings.provider_options, "all"))
    with Terminal() as terminal:
        target = measuring.measure_target(device, probes.all_probes(), terminal)
        write_atomically(output, target.to_json().encode())
        wrote = f"{output}. To emulate these kernels, add --precision float16 --target {output}."
        terminal.say(Paragraph("Wrote", wrote), *(Paragraph(*each) for each in _findings(target)))


def _findings(target: "Target") -> Iterator[tuple[str, str]]:
    narrow = dict.fromkeys(name for kernel in target.kernels if kernel.order for name in kernel.operators)
    yield "Inside", f"These work in float16: {', '.join(narrow)}." if narrow else "None is seen to work in float16."
    if target.flushes:
        yield "Flushes", "Subnormal values become zero."
    for gap in target.gaps:
        if gap.effect != "runs on the CPU":
            form = "".join(f" with {key} {value}" for key, value in gap.attributes.items())
            shapes = f" on {gap.when}" if gap.when else ""
            yield "Broken", f"{', '.join(gap.operators)}{form}{shapes} {gap.effect}. {gap.note}"
