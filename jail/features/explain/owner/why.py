"""Which rule of a plan decides an action."""

from jail.errors import ProfileError
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.plan.rules import decide, within
from jail.policy import schema
from jail.policy.executed import WORK_TREES
from jail.reasons import Reason
from jail.result import Verdict


def deciding_rule(plan: Plan, action: str, target: str) -> Verdict:
    if action == "connect":
        return _connection(plan, target)
    if action == "exec":
        return verdicts.execution(plan, target)
    if action in ("read", "write"):
        verdict = verdicts.file_access(plan, action, target)
        if action == "write" and verdict.allowed and _is_held(plan, verdict.target):
            rule = f"{verdict.rule}; the jail has a copy of its own, and yours is not written"
            return verdict._replace(rule=rule)
        return verdict
    raise ProfileError(f"action: {action!r} is not read, write, exec or connect")


def _is_held(plan: Plan, path: str) -> bool:
    from jail.features.git.plan.planning import PlannedGit

    rule, git = decide(plan.rules, path), plan.facts.get(PlannedGit)
    if git is None or rule is None or not rule.from_host:
        return False
    path = rule.host_path(path)
    is_in_held = any(within(path, each) for given in git.setups for each in given.held)
    return "/.git/" in path or (is_in_held and f"/{WORK_TREES}/" not in path)


def _connection(plan: Plan, target: str) -> Verdict:
    """The proxy's own two decisions. As there, a name is looked up only if it is allowed."""
    from jail.features.network import storage as answers
    from jail.features.network.owner.connector import Refused, allowed_addresses, resolve
    from jail.policy.hosts import Decision, Destination, Pattern, Rules

    profile = plan.profile
    scheme, _, rest = target.rpartition("://")
    port = 80 if scheme.lower() == "http" else 443
    wanted = schema.checked(lambda t: Destination.parse(t, port), rest.partition("/")[0], "target")
    if wanted.host in ("127.0.0.1", "localhost") and wanted.port in profile.ports:
        return Verdict(True, str(wanted), f"network.ports has {wanted.port}")
    rules = Rules(profile.reachable, profile.deny_hosts)
    decision = rules.by_name(wanted)
    if decision.askable and wanted in answers.in_force(plan):
        rules.allow.append(Pattern(*wanted))
        undo = f"take that back with `jail grants remove {wanted}`"
        decision = Decision(True, 'you answered "always for this workspace"', undo)
    if not decision.allowed:
        unless = ", unless a person approves it" if decision.askable and profile.ask else ""
        reason = Reason.NOT_GRANTED if decision.askable else Reason.DENIED
        rule = decision.rule + unless
        return Verdict(False, str(wanted), rule, decision.hint, reason, decision.fix)
    try:
        allowed_addresses(rules, wanted, resolve(wanted))
    except Refused as refusal:
        denial = refusal.denial
        return Verdict(False, str(wanted), denial.rule, denial.hint, denial.reason, denial.fix)
    except OSError:
        return Verdict(True, str(wanted), decision.rule, "but it does not resolve here")
    return Verdict(True, str(wanted), decision.rule, decision.hint)
