from jail.plan.planner import Planner


class AgentPlanner(Planner):
    pass
