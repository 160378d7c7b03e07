"""Spread grade.py over a Ray cluster: python examples/ray_grade.py SOURCE [COUNT]

SOURCE is an image with sh and python3, in any form that `jail images import` takes. Every node
must have jail installed, and be able to read SOURCE. RAY_ADDRESS names the cluster.
"""

import collections
import sys
from collections.abc import Iterator

import grade
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import jail

IMAGE = "grading"

ray.cloudpickle.register_pickle_by_value(grade)  # So that the nodes need no copy of grade.py.


@ray.remote(num_cpus=0)
def import_image(source: str) -> None:
    jail.import_image(source, IMAGE)


# Ray restarts a worker that was killed, and gives it the same attempt again. The old worker's
# jails ended with it.
@ray.remote(num_cpus=1, max_restarts=3, max_task_retries=3)
class Grader:
    def __init__(self) -> None:
        self.pool = jail.Pool("task", image=IMAGE, size=1, **grade.LIMITS)

    def grade(self, attempt: grade.Attempt) -> str:
        return grade.grade(self.pool, attempt)

    def close(self) -> None:
        self.pool.close()


def start_graders(source: str) -> list[ray.actor.ActorHandle]:
    """One import for each node, and then one grader for each of its CPUs."""
    nodes = [
        (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), int(cpus))
        for node in ray.nodes()
        if node["Alive"] and (cpus := node["Resources"].get("CPU"))
    ]
    ray.get([import_image.options(scheduling_strategy=node).remote(source) for node, _ in nodes])
    return [
        Grader.options(scheduling_strategy=node).remote()
        for node, cpus in nodes
        for _ in range(cpus)
    ]


def verdicts(source: str, attempts: list[grade.Attempt]) -> Iterator[tuple[str, str]]:
    """Each attempt's id and verdict. An attempt may run twice, but only the driver counts it."""
    idle, waiting, running = start_graders(source), collections.deque(attempts), {}
    while waiting or running:
        while idle and waiting:
            grader, attempt = idle.pop(), waiting.popleft()
            running[grader.grade.remote(attempt)] = grader, attempt
        if not running:
            raise RuntimeError(f"every grader has died, with {len(waiting)} attempts to go")
        [done], _ = ray.wait(list(running))
        grader, attempt = running.pop(done)
        try:
            verdict = ray.get(done)
        except ray.exceptions.RayActorError as error:  # Its node has gone, or its restarts have.
            print(f"Lost a grader: {error}", file=sys.stderr)
            waiting.append(attempt)
        else:
            idle.append(grader)
            yield attempt.id, verdict
    ray.wait([grader.close.remote() for grader in idle], num_returns=len(idle))


def main(source: str, count: int) -> int:
    given = grade.samples(count)
    return grade.report(list(verdicts(source, [attempt for attempt, _ in given.values()])), given)


if __name__ == "__main__":
    ray.init(address="auto")
    sys.exit(main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000))
