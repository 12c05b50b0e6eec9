"""`python -m compilepath`."""

import argparse


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m compilepath")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model in one graph, and time it beside stock")
    demo.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()

    from compilepath.demo import run

    run.main(arguments.steps)


if __name__ == "__main__":
    main()
