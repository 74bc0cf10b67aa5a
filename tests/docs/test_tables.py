from logitree.core.routes import ROUTES
from tools.write_tables import PAGE, written


def test_the_tables_of_fields_and_tensors_are_current():
    assert PAGE.read_text() == written(PAGE.read_text()), "run `make generated`"


def test_every_route_has_its_tables():
    marks = " ".join(line for line in PAGE.read_text().splitlines() if line.startswith("<!--"))
    for route in ROUTES:
        assert {route.request.__name__, route.result.__name__, route.model} <= set(marks.split())


def test_a_stale_table_is_written_again():
    table = written("<!-- fields TextRequest -->\n| old |\n\nText\n")
    assert "| `top_k` | integer from 0 to 1024 |" in table
    assert "old" not in table and table.endswith("|\n\nText\n")
