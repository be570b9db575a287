"""Edits of config.toml leave the owner's comments where they were."""

import tomllib

import pytest
import tomlkit

from support.fuzzing import rounds
from treadle.daemon.config.editing import edited

TABLES = {
    "[aliases]": ["", 'a = "acme/m"\n'],
    "[model.sql]  # Beside.": ["", 'base = "a"\n', "system = '''\n# Role\n[a link](b)\n'''\n"],
    '[model."acme/m"]': ["pinned = false\n", 'system = """\n# Role"""\n'],
    "  [model.other]": ['stop = [\n  # Why.\n  ["x"]]\n', "# top_k = 3\n\n"],
}


def add_alias(document):
    document.setdefault("aliases", {})["db"] = "sql"


def pin(document):
    document["model"]["sql"]["pinned"] = True


def add_table(document):
    document["model"]["new"] = {"pinned": True}


def test_a_new_key_goes_before_the_next_tables_comment():
    text = '[aliases]\na = "m"\n\n# Mine.\n[model.sql]\n'
    assert edited(text, add_alias) == text.replace('"m"\n', '"m"\ndb = "sql"\n')


@pytest.mark.parametrize("change", [add_alias, pin, add_table])
def test_each_comment_stays_above_its_header(change):
    for rng in rounds("config edits", 60):
        headers = rng.sample(list(TABLES), len(TABLES))
        heads = {each: f"# Of {each}.\n" * rng.randrange(3) + f"{each}\n" for each in headers}
        text = "".join(
            heads[each] + rng.choice(TABLES[each]) + "\n" * rng.randrange(2) for each in headers
        )
        assert edited(text, lambda _: None) == tomlkit.dumps(tomlkit.parse(text)), text
        change(expected := tomllib.loads(text))
        result = edited(text, change)
        assert tomllib.loads(result) == expected, text
        assert all(head in result for head in heads.values()), text
        assert result.count("#") == text.count("#"), text
