"""`python -m compilepath`."""

import argparse

import torch

from compilepath import doctor
from compilepath._compat.fx_metaclass import without_deprecated_call


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m compilepath")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model in one graph, and time it beside stock")
    demo.add_argument("--steps", type=int, default=600)
    demo.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    commands.add_parser("doctor", help="check the versions, the compiler and the GPU, and say how to fix them")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return doctor.main()
    if arguments.steps < 1:
        demo.error("--steps must be 1 or more")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        demo.error("--device cuda: torch sees no GPU")
    if obstacles := doctor.obstacles_to_demo():
        parser.exit(1, "\n".join(["The demo cannot run:", *map(str, obstacles), ""]))

    from compilepath.demo import run

    with without_deprecated_call():
        run.main(arguments.steps, arguments.device)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
