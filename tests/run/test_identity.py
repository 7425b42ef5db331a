"""The names that a user gives to keyword arguments are never taken for settings."""

import pytest

from jaxrl.errors import InputError
from jaxrl.run.folder import RunFolder
from jaxrl.run.identity import Identity


@pytest.mark.parametrize("key", ["rewards.0.args", "data.chat_template_kwargs"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{model: a}", "{model: b}"),
        ("{judge: {revision: a}}", "{judge: {revision: b}}"),
        ("{function: 3}", "{function: 4}"),
        ("{function: 'a.py:f'}", "{function: 'b.py:f'}"),
        ("{}", "{limit: null}"),
    ],
)
def test_any_change_of_keyword_arguments_makes_another_job(configure, key, old, new):
    job = Identity.from_record(Identity(configure(f"{key}={old}"), {}, {}, {}).record())
    assert job.changed_settings(configure(f"{key}={old}", "rewards.0.timeout=5")) == []
    assert [line.split()[0] for line in job.changed_settings(configure(f"{key}={new}"))] == [key]


def test_overwrite_does_not_move_a_file_that_the_arguments_name(configure, tmp_path):
    (rubric := tmp_path / "run" / "rubric.txt").parent.mkdir()
    rubric.touch()
    with pytest.raises(InputError, match=r"rubric\.txt is in use"):
        RunFolder(str(rubric.parent)).move_aside(configure(f"rewards.0.args={{judge: {{rubric: '{rubric}'}}}}"))
