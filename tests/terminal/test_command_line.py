import click
import pytest
from hypothesis import given, strategies as st

from jail.cli.run import run
from jail.terminal import options

pytestmark = pytest.mark.no_jail

SPELLINGS = [word for option in options.OF_RUN for word in option.spellings.split()]
ODD = ["--", "-", "", "-h", "--help", "--cpus=1", "-pdev", "--time", "dev", "a b", "\udcff", "."]


@given(st.lists(st.sampled_from(SPELLINGS) | st.sampled_from(ODD), max_size=8))
def test_a_plain_run_is_read_as_click_reads_it(words):
    words = [*words, "true"]
    if plain := options.plain_run(words):
        assert plain == run.make_context("run", words).params


def test_ordinary_words_are_plain():
    plain = options.plain_run(["-p", "dev", "--env", "A", "--env", "B", "--stage", "ls", "--json"])
    assert (plain["profile"], plain["env"], plain["stage"]) == ("dev", ("A", "B"), True)
    assert (plain["command"], plain["json"]) == (("ls", "--json"), False)


@pytest.mark.parametrize("words", [[], ["--"], ["-p"], ["-p", "dev"], ["--nope", "true"]])
def test_mistakes_are_left_to_click(words):
    assert options.plain_run(words) is None
    with pytest.raises(click.UsageError):
        run.make_context("run", words)
