"""One history, wholly decided by its seed."""

from random import Random

from tests.simulation.actors import Actors
from tests.simulation.referee import BLUR, Referee
from tests.simulation.scenario import LEASE, Habits, draw
from tests.simulation.world import World


def play(seed, trace=None):
    """Raise `Violation` if this history breaks a guarantee. `trace` is called like `print`."""
    random = Random(seed)
    scenario = draw(random)
    world = World(random, scenario, trace)
    world.log(scenario)
    referee = Referee(world, scenario)
    actors = Actors(world, scenario, referee)

    delay = 0
    for _ in range(scenario.calls):
        world.spawn(actors.caller(), delay)
        delay += world.up_to(2 * scenario.pace) + (2 * LEASE if world.chance() < 0.15 else 0)
    if world.strikes(scenario.faults.wipe):
        world.spawn(actors.amnesia(), world.up_to(world.span), mortal=False)
    if world.strikes(scenario.faults.release):
        world.spawn(actors.operator(), world.up_to(world.span), mortal=False)
    world.run()
    referee.check_nothing_lost()

    # Whatever went wrong, one later call must get the key going again.
    world.calm_down()
    actors.habits = Habits(repeat=0.5)
    record = world.record
    wake = max([world.now, *(call.wake for call in (record.waiting, record.owed) if call)])
    world.now = wake + (LEASE << referee.resends) + BLUR
    if record.waiting and 0 <= record.waiting.until + BLUR - world.now < 2 * BLUR:
        world.now += 2 * BLUR  # A call skipped just as a lost holder runs out is lost with it.
    probe = len(referee.jobs)
    world.spawn(actors.caller())
    world.run()
    referee.check_healed([*referee.jobs.values()][probe])
    referee.check_order()
    return referee
