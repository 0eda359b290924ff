from pulse_swarm.cli.process import run_command


def main() -> None:
    run_command("pulse_swarm.cli.commands", takes_invite=True)


if __name__ == "__main__":
    main()
