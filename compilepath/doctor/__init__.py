"""`python -m compilepath doctor`: what is wrong with this installation, and the command that fixes it."""

from compilepath.doctor import gpu_kernels, libraries, toolchain
from compilepath.doctor.diagnosis import Diagnosis, Level
from compilepath.doctor.stack import examine


def main() -> int:
    stack = examine()
    findings = [*libraries.diagnose(stack), *toolchain.diagnose(), *gpu_kernels.diagnose(stack)]
    print(*findings, sep="\n")
    problems = sum(finding.level is Level.PROBLEM for finding in findings)
    print(f"\n{problems} problem{'s' * (problems > 1)} to fix." if problems else "\ncompilepath can run here.")
    return int(problems > 0)


def obstacles_to_demo() -> list[Diagnosis]:
    stack = examine()
    findings = [*libraries.diagnose(stack, needs_fbgemm=True), *toolchain.diagnose()]
    return [finding for finding in findings if finding.level is Level.PROBLEM]
