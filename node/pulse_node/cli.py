"""The pulse-node command."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pulse_node.cores import limit_libraries
from pulse_node.hours import Hours
from pulse_node.launch import Launch
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import (
    Announce,
    DashboardHost,
    Device,
    Invite,
    MaxDisk,
    ReportTo,
    RewardEnv,
    check_port,
    claim_first_free,
    default_state_dir,
    new_app,
    open_dashboard_port,
    parse_size,
    read_network_config,
)
from pulse_swarm.cli.process import restart, run_until_stopped
from pulse_swarm.envs.reward_workers.variables import check_variables
from pulse_swarm.errors import UserError
from pulse_swarm.heap import map_large_tensors
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder

app = new_app()


class RoleFlag(StrEnum):
    """The values of --role."""

    trainer = "trainer"
    rollout = "rollout"


class Dtype(StrEnum):
    """The values of --dtype."""

    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"


class Engine(StrEnum):
    """The values of --engine."""

    auto = "auto"
    builtin = "builtin"
    vllm = "vllm"


@app.command()
def node(
    role: Annotated[RoleFlag, typer.Option(help="A trainer learns. A rollout node only samples, in far less memory.")],
    bootstrap: Annotated[
        list[str], typer.Option(metavar="MADDR", help="The address that pulse-bootstrap prints. May be repeated.")
    ],
    invite: Invite = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For its key and data. Default: under ~/.local/state.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Shown to everyone in the run.")] = None,
    device: Device = "auto",
    dtype: Annotated[
        Dtype, typer.Option(help="What it computes in. auto is bfloat16 on a GPU that has it, and otherwise float32.")
    ] = Dtype.auto,
    engine: Annotated[
        Engine,
        typer.Option(help="What a rollout node samples with. auto is vllm if that is installed and fits the GPU."),
    ] = Engine.auto,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="CPU threads to compute on. Default: an equal share with the other nodes here."),
    ] = None,
    dashboard: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve the dashboard here too.")] = None,
    dashboard_host: DashboardHost = None,
    report_to: ReportTo = None,
    max_disk: MaxDisk = None,
    max_upload: Annotated[
        str | None, typer.Option(metavar="RATE", help="Send no faster than, say, 10Mbit or 1MB a second.")
    ] = None,
    hours: Annotated[
        str | None, typer.Option(metavar="SPANS", help="Work only then, such as 23:00-08:00 or 'mon-fri 9-17, 1-7'.")
    ] = None,
    trust_code: Annotated[
        list[str] | None, typer.Option(metavar="HASH", help="Run the reward code that has this hash, without asking.")
    ] = None,
    reward_env: RewardEnv = None,
    listen: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Like /ip4/0.0.0.0/tcp/31338, or `none`. Default: any port.")
    ] = None,
    announce: Announce = None,
    micro_batch_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens to train on at once. Default: what fits.")
    ] = None,
    gradient_checkpointing: Annotated[
        bool, typer.Option("--gradient-checkpointing", help="Train in less memory, and more slowly.")
    ] = False,
    outer_state_on_host: Annotated[
        bool, typer.Option("--outer-state-on-host", help="Spare the GPU 4 bytes a parameter. Default: if it is tight.")
    ] = False,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Start even if memory or disk seems too small.")
    ] = False,
) -> None:
    """Join a pulse-swarm run, and work for it until its last round or Ctrl-C."""
    network_config = read_network_config(bootstrap, listen, announce, max_upload)
    disk_bytes = parse_size(max_disk, "--max-disk")
    check_variables(reward_env or ())
    map_large_tensors()
    launch = Launch.read(role.value, device)
    schedule, variables = Hours.parse(hours) if hours else None, dict(os.environ)
    if schedule and launch.ranks > 1:
        raise UserError("--hours does not work under torchrun. Start and stop it with a timer of the system.")
    if schedule:
        schedule.wait_for_start(lambda text: print(text, flush=True))
    if threads := threads or launch.threads:
        limit_libraries(threads)
    if launch.rank:
        launch.follow(device)
        return
    usual_folder = default_state_dir(role.value, network_config.entry_points[0])
    with StateFolder.claim(state_dir) if state_dir else claim_first_free(usual_folder) as folder:
        identity = folder.key()
        listener = open_dashboard_port(dashboard, dashboard_host or (), folder) if dashboard else None
        check_port(network_config)
        events = EventLog(folder.events_file)
        with showing(events) as display:
            if not state_dir:
                display.log(f"its key and data are in {folder.path}")
            events.working("loading PyTorch")
            import torch

            from pulse_node.consent import Consent
            from pulse_node.engine_choice import check_choice
            from pulse_node.main import NodeOptions, run_node
            from pulse_node.parts import Loader
            from pulse_swarm.config.planner import MemoryFlags
            from pulse_swarm.model.devices import choose_device
            from pulse_swarm.swarm.membership import Profile

            if threads:
                torch.set_num_threads(threads)
            shown_name = (name or f"{role.value}-{identity.peer_id[-6:]}")[:80]
            trusted = [code.strip().lower() for code in trust_code or ()]
            consent = Consent(trusted, display.ask if display.can_ask else None)
            flags = MemoryFlags(micro_batch_tokens, gradient_checkpointing, outer_state_on_host)
            with launch.leading(device) as group:
                chosen = str(group.device if group else choose_device(device))
                profile = Profile(identity, role.value, shown_name, chosen, disk_bytes, invite)
                check_choice(engine.value, role.value, chosen)
                loader = Loader(chosen, dtype.value, flags, engine.value, reward_env or (), group)
                options = NodeOptions(loader, consent, listener, report_to or (), not threads, skip_checks)
                work = run_node(profile, network_config, folder, events, options)
                is_off_duty = run_until_stopped(schedule.cut_short(work)) if schedule else run_until_stopped(work)
    if is_off_duty:
        restart(sys.argv[1:], variables)
