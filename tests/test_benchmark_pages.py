"""The figures in the manual are those of benchmarks/results.csv. Nothing is timed here."""

from benchmarks import page, results, tables
from benchmarks.harness import Row
from benchmarks.headlines import HEADLINES, headline_rows


def test_pages_show_the_results():
    for path, parts in page.generated_parts(results.read()).items():
        current = page.filled(path, parts) == path.read_text(encoding="utf-8")
        assert current, f"{path.name} is out of date: run python -m benchmarks.page"


def test_each_headline_has_a_row():
    assert list(headline_rows(results.read())) == HEADLINES


def test_a_grid_keeps_missed_targets_and_other_rows_and_repeats_no_headline():
    rows = [
        Row("add, small", 1e-6, "torch", 2e-6, 1),
        Row("add, large", 4e-3, "torch", 2e-3, 0.7),
        Row("add, large", 4e-3, "np.add", 4e-3),
        headline := Row("exp, small", 1e-6, "torch", 3e-6),
        Row("a | b", 1e6, "torch", 2e7, unit="B"),
    ]
    assert tables.suite_tables("kernels", rows, {headline}).splitlines() == [
        "| Case | small | large |",
        "|---|---|---|",
        "| add | 1 µs: 2.00x | 4 ms: 0.50x (**missed** 0.7x), 1.00x |",
        "| exp | [a headline](benchmarks.md) |  |",
        "",
        "| Case | ivalue | Peer |  | Ratio | Target |",
        "|---|--:|---|--:|--:|---|",
        r"| a \| b | 1 MB | torch | 20 MB | 20x |  |",
    ]
