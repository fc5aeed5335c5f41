from pathlib import Path


def test_enrol_says_which_column_it_took(run):
    Path("a.csv").write_text(
        "name,e1,e2,e3\nZo\u00eb,0.1,0.5,-0.2\nZoe\u0308,0.2,0.4,0.3\nbob,0.7,0.1,0.2\n", "utf-8"
    )
    assert (
        "Read 3 rows of 2 subjects, from column 'name'." in run("enrol g a.csv --key a.key --create").stderr
    )


def test_a_broken_export_enrols_nobody_until_it_is_overridden(run):
    Path("a.csv").write_text("name,e1,e2,e3\nann,0.3,0.1,0.2\n")
    run("enrol g a.csv --key a.key --create")
    Path("b.csv").write_text("".join(f"{name},0.1,0.5,-0.2\n" for name in ("bob", "cy", "di")))
    assert "--skip-export-checks" in run("enrol g b.csv --key a.key", 2).stderr
    assert run("info g --json").records[0]["subjects"] == 1
    run("enrol g b.csv --key a.key --skip-export-checks")
    assert run("info g --json").records[0]["subjects"] == 4
