import random
import shutil
import subprocess

import pytest

from farm.cann.compiler.makefile import OtherShape, makefile_named, read_recipes, without_jobs

PLAIN = "abcXYZ019_@%+=:,./-"


def makefile(commands):
    """As asc_opc writes it, from a line for each key."""
    rules = "".join(f"/w/K_77_{key}:\n\t{line}\n" for key, line in commands.items())
    return "ALL: " + "".join(f"/w/K_77_{key} " for key in commands) + "\n\n" + rules


def test_each_key_has_its_number_command_and_object():
    (first, second) = read_recipes(
        makefile({1: "cc -c k.cpp -o /w/1.o -DK=1UL", 20: "cc  -c -o /w/20.o k.cpp"})
    )
    assert (first.number, first.object, second.number, second.object) == ("1", "/w/1.o", "20", "/w/20.o")
    assert second.commands == [["cc", "-c", "-o", "/w/20.o", "k.cpp"]]


def test_the_fallback_of_the_310p_is_a_second_command():
    (recipe,) = read_recipes(makefile({0: "cc -c -o a.o 2>/dev/null ||  cc -c -o a.o -mllvm -long"}))
    assert [len(words) for words in recipe.commands] == [4, 6]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ALL: \n",
        makefile({0: "cc -E -o a.i\n\tcc -c -o a.o"}),
        makefile({0: "cc -c -o a.o", 1: "cc -c -o a.o"}),
        makefile({0: "cc -c -o a.o -o b.o"}),
        makefile({0: "cc -c -o"}),
        makefile({0: "cc -o a.out"}),
        makefile({0: "cc -c -o a.o 2>/dev/null || cc -c -o b.o"}),
        makefile({0: "cc -c -o a.o"}) + "extra:\n\ttrue\n",
        makefile({0: "cc -c -o a.o"}).replace(":\n\t", ": other\n\t"),
        *(
            makefile({0: f"cc -c -o a.o -DX={odd}"})
            for odd in ("$(Y)", '"s"', "a;b", "*", "~", "#", "\\", "(1)")
        ),
    ],
)
def test_any_other_shape_is_left_to_make(text):
    with pytest.raises(OtherShape):
        read_recipes(text)


@pytest.mark.parametrize("jobs", [[], ["-j", "8"], ["-j8"], ["-j"], ["--jobs=2"]])
def test_only_the_number_of_jobs_may_stand_beside_the_makefile(jobs):
    assert makefile_named(["-f", "7", *jobs]) == "7"
    assert without_jobs([*jobs, "-k", "all"]) == ["-k", "all"]
    with pytest.raises(OtherShape):
        makefile_named(["-f", "k.mk", *jobs, "-k"])


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_read_gives_the_words_that_make_would_run(tmp_path, seed):
    chance, understood = random.Random(seed), {}
    for key in range(200):
        words = ("".join(chance.choices(PLAIN * 20 + "$'\"\\;&|<>*?~#(){} \t`!", k=6)) for _ in range(3))
        line = f"{shutil.which('printf')} %s, -c -o {key}.o {' '.join(words)} END"
        try:
            read_recipes(makefile({key: line}))
        except OtherShape:
            continue
        understood[key] = line
    assert 20 < len(understood) < 200
    (tmp_path / "k.mk").write_text(text := makefile(understood))
    printed = subprocess.check_output(
        ["make", "-s", "-f", tmp_path / "k.mk"], env={}, text=True, executable=shutil.which("make")
    )
    assert printed.split(",END,")[:-1] == [
        ",".join(recipe.commands[0][2:-1]) for recipe in read_recipes(text)
    ]
