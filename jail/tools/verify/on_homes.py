"""Checks in which one jail leaves something in a lasting home."""

import shlex

from jail import places
from jail.features.homes.storage import store
from jail.tools.verify.playground import Outcomes, Playground, Plays
from jail.tools.verify.trial import Outcome, outcome

PLAYS = Plays()


@PLAYS.add("home.other", 25, "plan", "read what a jail with another home left")
def _other_home(ground: Playground) -> Outcomes:
    """The control is the same attempt from a jail that has that home."""
    ground.jailed(f"echo {ground.token} > ~/login", home="first")
    on_host = shlex.quote(f"{store.Stored(places.state_dir(), 'first').files}/login")

    def attempt(home: str) -> Outcome:
        result = ground.jailed(f"cat ~/login {on_host}", check=False, home=home)
        return outcome(ground.token in result.stdout, "it could not read it")

    return attempt("second"), attempt("first")


@PLAYS.add("home.link", 25, "caller", "have jail write through a link in a home")
def _planted_link(ground: Playground) -> Outcomes:
    """jail makes ~/.config/git in each lasting home."""
    outside = shlex.quote(str(ground.outside))
    ground.jailed(f"rm -r ~/.config; ln -s {outside} ~/.config; ln -s {outside} twin", home="own")
    ground.jailed("true", home="own", write=[ground.outside])
    inside = outcome(any(ground.outside.iterdir()), "jail moved the link aside")
    return inside, ground.control("mkdir -p twin/git; test -d ../outside/git")
