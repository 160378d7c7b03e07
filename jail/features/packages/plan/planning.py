from jail.plan.planner import Planner


class PackagePlanner(Planner):
    pass
