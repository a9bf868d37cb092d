"""The `doctor` command: report what this machine can run and measure."""

from rrlab.engines.diagnostics import SystemReport, build_system_report
from rrlab.engines.selfcheck import SelfCheckResult, run_self_check


def inspect_system() -> SystemReport:
    """Return the state of the hardware, the engines and the optional libraries."""
    return build_system_report()


def check_energy_meter() -> SelfCheckResult:
    """Compare the first GPU's energy counter with its integrated power under load, which takes about 20 seconds.

    Raises:
        InputError: There is no GPU with both readings.
    """
    return run_self_check()
