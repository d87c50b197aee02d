import csv
import shutil
import subprocess
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from pixelcnn import pages
from pixelcnn.data import cifar
from pixelcnn.lab import runs
from pixelcnn.lab.report import analysis, plots
from pixelcnn.lab.statistics import Difference
from tests.support import write_run


def write_arm(root, precision, finals, seeds=range(9), **options):
    for seed, final in zip(seeds, finals, strict=False):
        name = "-".join(map(str, (precision, seed, *options.values())))
        write_run(root, name, [final + 0.2, final + 0.1, final], precision=precision, seed=seed, **options)


def test_a_paired_interval_matches_a_calculation_by_hand(cli, tmp_path):
    write_arm(tmp_path, "bf16", [3.004, 3.105, 3.206])
    write_arm(tmp_path, "fp32", [3.0, 3.1, 3.2])
    report = cli("report", tmp_path, "--json").json()
    [comparison] = report["comparisons"]
    half = 4.302653 * 0.001 / 3**0.5  # Student's t at 2 degrees of freedom
    assert comparison["interval"] == pytest.approx([0.005 - half, 0.005 + half], abs=1e-8)
    assert (comparison["settings"], comparison["paired"], comparison["verdict"]) == (
        {"precision": "bf16"},
        True,
        "worse",
    )
    assert [(group["n"], group["mean"], group["std"]) for group in report["groups"]][1] == pytest.approx((3, 3.1, 0.1))
    assert (
        cli("report", tmp_path, "--baseline=precision=BF16", "--json").json()["comparisons"][0]["verdict"] == "better"
    )
    cli("report", tmp_path, "--baseline=precision=tf32").assert_refused("precision=tf32")


def test_different_seeds_are_compared_unpaired(cli, tmp_path):
    a, b = [3.0, 3.1, 3.3], [3.05, 3.2, 3.22, 3.4]
    write_arm(tmp_path, "fp32", a)
    write_arm(tmp_path, "bf16", b, seeds=range(5, 9))
    [comparison] = cli("report", tmp_path, "--json").json()["comparisons"]
    assert comparison["interval"] == pytest.approx(stats.ttest_ind(b, a, equal_var=False).confidence_interval())
    assert (comparison["paired"], comparison["verdict"]) == (False, "not distinguishable")


@pytest.mark.parametrize("compare", [Difference.of_pairs, Difference.of_groups])
def test_one_comparison_in_twenty_claims_a_gap_that_is_not_there(compare):
    runs = np.random.default_rng(0).normal(3, 0.01, (4000, 2, 3))
    assert 0.03 < np.mean([compare(*pair).sign != 0 for pair in runs]) < 0.06


def test_the_seeds_that_it_asks_for_would_show_the_gap_four_times_in_five():
    seeds = Difference.of_pairs([-0.005, 0, 0.005], [0, 0, 0]).seeds_needed(0.004)
    gaps = np.random.default_rng(0).normal(0.004, 0.005, (4000, seeds))
    assert 0.78 < np.mean(stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05) < 0.86


def test_unfinished_diverged_and_repeated_runs_are_shown_and_not_miscounted(cli, tmp_path):
    write_arm(tmp_path, "fp32", [3.0, 3.1])
    write_run(tmp_path, "again", [3.2, 3.12, 3.0], precision="highest", seed=0)
    write_run(tmp_path, "going", [3.3, 3.2], precision="bf16", seed=0)
    with (tmp_path / "going/metrics.jsonl").open("a") as file:
        file.write('{"step": 300, "test_b')
    ending = [{"step": 150, "skipped_steps": 10}, {"step": 150, "diverged": True}]
    write_run(tmp_path, "gone", [3.0], extra=ending, precision="bf16", seed=1)
    report = cli("report", tmp_path, tmp_path / "gone", "--json").json()
    exact, rounded = report["groups"]
    assert (len(report["runs"]), exact["n"], exact["step"], exact["repeated_seeds"]) == (5, 2, 300, [0])
    assert report["comparisons"][0]["step"] == 200
    assert report["comparisons"][0]["difference"] == pytest.approx(3.2 - (3.11 + 3.2) / 2)
    assert (rounded["n"], rounded["unfinished"], rounded["diverged"], rounded["skipped_steps"]) == (1, 1, 1, 10)
    assert report["comparisons"][0]["interval"] is None
    shown = cli("report", tmp_path).out
    assert "repeats seed 0" in shown
    assert "1 diverged" in shown


def test_runs_tested_on_different_data_are_not_compared(cli, tmp_path):
    write_arm(tmp_path, "fp32", [3.0, 3.1])
    write_arm(tmp_path, "bf16", [3.0, 3.1], data="other")
    report = cli("report", tmp_path, "--json").json()
    assert report["comparisons"] == []
    assert "different data" in report["notes"][0]


def test_each_group_meets_the_baseline_on_its_own_hardware(cli, tmp_path):
    for kind, level in (("gpu", 3.0), ("tpu", 4.0)):
        write_arm(tmp_path, "fp32", [level, level + 0.1], kind=kind)
        write_arm(tmp_path, "bf16", [level + 0.01, level + 0.12], kind=kind)
    comparisons = cli("report", tmp_path, "--json").json()["comparisons"]
    assert [one["difference"] for one in comparisons] == pytest.approx([0.015, 0.015])
    assert [one["baseline"]["devices"] for one in comparisons] == ["1 x gpu", "1 x tpu"]


def test_the_page_is_self_contained_and_names_stay_text(cli, tmp_path):
    for seed, (name, scores) in enumerate({"=cmd()": [3, 2.9249, 2.91], "<script>$x^": [3, 2.93, 2.9251]}.items()):
        write_run(tmp_path / "runs", name, scores, data=cifar.TEST_HASH, seed=seed)
    outputs = f"--output={tmp_path}/a.html", f"--csv={tmp_path}/a.csv"
    assert cli("report", tmp_path / "runs", *outputs, "--json").json()["groups"][0]["reached_published_at"] == [200]
    page = (tmp_path / "a.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count('src="') == page.count('src="data:image/svg') == 3
    assert "1 of 2, at step 200" in page
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(row["name"], row["value"]) for row in rows] == [("<script>$x^", "2.9251"), ("'=cmd()", "2.91")]


def write_crossing_arms(root):
    """bf16 leads by 0.5 at step 100, and trails by 0.5 at the end."""
    for seed in range(3):
        write_run(root, f"a{seed}", [5.0 + seed / 100, 4.0, 3.0 + seed / 100], precision="fp32", seed=seed)
        write_run(root, f"b{seed}", [4.5 + seed / 99, 4.0, 3.5 + seed / 99], precision="bf16", seed=seed)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "mixed"])
def test_a_young_run_in_any_group_leaves_the_verdict_as_it_is(precision, cli, tmp_path):
    write_crossing_arms(tmp_path)
    write_run(tmp_path, "young", [4.8], precision=precision, seed=3)
    first = cli("report", tmp_path, "--json").json()["comparisons"][0]
    assert (first["label"], first["step"], first["verdict"]) == ("precision=bf16", 300, "worse")
    assert "step 300" in first["explanation"]


def test_short_finished_runs_do_not_drag_their_group_back(cli, tmp_path):
    write_crossing_arms(tmp_path)
    for seed in (1, 2):
        shutil.rmtree(tmp_path / f"b{seed}")
        write_run(tmp_path, f"b{seed}", [4.5], precision="bf16", seed=seed, num_steps=100)
    report = cli("report", tmp_path, "--json").json()
    assert [(one["step"], one["verdict"]) for one in report["comparisons"]] == [(300, "not distinguishable")]
    assert "Left out, having no test_bpd at step 300: b1, b2." in report["notes"]


@pytest.mark.parametrize(
    ("precision", "other"),
    [
        ("mixed", {"scores": [4.0]}),
        ("mixed", {"scores": [40, 40, 40]}),
        ("fp32", {"scores": [4.0], "precision": "bf16"}),
    ],
)
def test_a_stray_run_in_another_precision_leaves_a_tuning_comparison_as_it_is(precision, other, cli, tmp_path):
    write_arm(tmp_path, precision, [3.0, 3.1, 3.2], learning_rate=0.001)
    write_arm(tmp_path, precision, [3.5, 3.61, 3.7], learning_rate=0.01)
    [alone] = cli("report", tmp_path, "--json").json()["comparisons"]
    write_run(tmp_path, "stray", learning_rate=1, **other)
    among = cli("report", tmp_path, "--json").json()["comparisons"][0]
    assert [among[key] for key in ("step", "interval", "verdict")] == [300, alone["interval"], "worse"]
    cli("report", tmp_path, "--baseline=learning_rate=1", "--baseline=learning_rate=0.01").assert_refused("twice")


def test_schedules_that_end_with_their_runs_meet_at_their_ends(cli, tmp_path):
    for seed in range(3):
        write_run(tmp_path, f"short{seed}", [3.5 + seed / 99], schedule="cosine", num_steps=100, seed=seed)
        write_run(tmp_path, f"long{seed}", [4, 3.6, 3 + seed / 100], schedule="cosine", seed=seed)
    write_run(tmp_path, "going", [4.2], schedule="cosine", num_steps=900)
    report = cli("report", tmp_path, "--baseline=num_steps=100", "--json").json()
    [comparison] = report["comparisons"]
    assert (comparison["step"], comparison["baseline_step"], comparison["verdict"]) == (300, 100, "better")
    assert any("num_steps=900 is not compared" in note for note in report["notes"])


def test_a_gap_that_only_one_of_many_comparisons_barely_shows_is_not_claimed(cli, tmp_path):
    write_arm(tmp_path, "fp32", [3.0, 3.0, 3.0])
    write_arm(tmp_path, "bf16", [3.002, 3.003, 3.004])  # t = 5.2, so p = 0.035
    [alone] = cli("report", tmp_path, "--json").json()["comparisons"]
    write_arm(tmp_path, "mixed", [3.001, 2.999, 3.0])
    among = cli("report", tmp_path, "--json").json()["comparisons"][0]
    assert (alone["verdict"], among["verdict"]) == ("worse", "not distinguishable")
    assert among["interval"] == alone["interval"]
    assert among["holm_p_value"] == pytest.approx(2 * stats.ttest_1samp([2, 3, 4], 0).pvalue)
    assert ["Holm" in one["explanation"] for one in (alone, among)] == [False, True]


def test_the_default_baseline_is_sound_and_nearest_to_the_defaults(cli, tmp_path):
    for rate, score in ((0.001, 8.6e32), (0.002, 3.6), (0.005, 3.5), (0.0001, 9.5)):
        write_arm(tmp_path, "fp32", [score, score + 0.01], learning_rate=rate)
    report = cli("report", tmp_path, "--json").json()
    assert [one["baseline"] for one in report["comparisons"]] == [{"learning_rate": 0.002}] * 2
    assert sum(group["diverged"] for group in report["groups"]) == 2


def test_tuning_is_sent_to_validation_and_seeds_are_advised_only_for_arithmetic(cli, tmp_path):
    write_arm(tmp_path / "rates", "fp32", [3.0, 3.3], learning_rate=0.001, validation_examples=5)
    write_arm(tmp_path / "rates", "fp32", [3.2, 3.1], learning_rate=0.002, validation_examples=5)
    write_arm(tmp_path / "arithmetic", "fp32", [3.0, 3.3])
    write_arm(tmp_path / "arithmetic", "bf16", [3.2, 3.1])
    shown = [cli("report", tmp_path / name).out for name in ("rates", "arithmetic")]
    assert [("--metric=validation_bpd" in text, "would need" in text) for text in shown] == [(1, 0), (0, 1)]


def test_memory_for_a_long_log_is_a_few_numbers_a_line(cli, tmp_path):
    line = {"train_bpd": 3.5, "grad_norm": 1.0, "learning_rate": 0.1, "images_per_second": 9.0, "skipped_steps": 0}
    write_run(tmp_path, "short", [3.0])
    write_run(tmp_path, "long", [3.0], extra=({"step": i, **line} for i in range(20_000)))
    cli("report", tmp_path / "short")  # imports
    tracemalloc.start()
    assert cli("report", tmp_path / "long", "--metric=train_bpd", "--json").json()["groups"][0]["step"] == 19_999
    peak = tracemalloc.get_traced_memory()[1] - 2**24  # reading a JSON file reserves that much
    tracemalloc.stop()
    assert peak < 20_000 * 100


def test_scores_at_different_depths_are_neither_compared_nor_drawn_together(cli, tmp_path):
    write_arm(tmp_path / "runs", "fp32", [3.0, 3.1], data=cifar.TEST_HASH, n_bits=8)
    write_arm(tmp_path / "runs", "fp32", [1.0, 1.1], data=cifar.TEST_HASH, n_bits=5)
    report = cli("report", tmp_path / "runs", "--json", f"--output={tmp_path}/page.html").json()
    assert (report["comparisons"], [run["reached_published_at"] for run in report["runs"]]) == ([], [None] * 4)
    assert "different n_bits" in report["notes"][0]
    assert "test_bpd, n_bits=5" in (tmp_path / "page.html").read_text()


def test_columns_that_say_nothing_new_are_left_out(cli, tmp_path):
    write_arm(tmp_path, "fp32", [3.0, 3.1], clip_norm=None)
    write_arm(tmp_path, "fp32", [3.0, 3.1], clip_norm=1)
    shown = cli("report", tmp_path).out
    assert [word for word in ("Compared", "Skipped", "Holm", "clip_norm=None", "2.92") if word in shown] == []
    assert (shown.count("Runs"), "clip_norm=none" in shown) == (1, True)  # the first table's title


@pytest.fixture
def costly(tmp_path):
    """Two groups, whose 300 steps of 320 images took 100 s and then 200 s. One has an awkward name."""
    pace = [{"step": 100, "images_per_second": 320}, {"step": 300, "images_per_second": 320}]
    how = {"extra": pace, "record": {"parameters": 1234, "flops_per_image": 10**9}}
    for seed in range(2):
        write_run(tmp_path / "runs", f"a{seed}", [4, 3.5, 3 + seed / 10], seed=seed, **how)
        write_run(tmp_path / "runs", f"b{seed}", [4, 3.6, 3.2], seed=seed, init_from="$\\x_|<b>%\n猫$", **how)
    return tmp_path / "runs"


def test_a_table_has_each_score_beside_its_cost_and_names_stay_text(costly, cli, tmp_path):
    assert [cli("report", costly, f"--table={tmp_path}/t.{kind}").status for kind in ("md", "tex")] == [0, 0]
    minus = "\N{MINUS SIGN}"
    name = r"\$\\x\_\|\<b\>%\\n猫\$"
    assert [line for line in (tmp_path / "t.md").read_text().splitlines() if line and "---" not in line] == [
        "| Parent model | Seeds | Bits/dim | Params | FLOP | Time |",
        "| none | 2 | 3.0500 ± 0.0707 | 1.23k | 9.6e13 | 5 min |",
        f"| {name} | 2 | 3.2000 ± 0.0000 | 1.23k | 9.6e13 | 5 min |",
        "| Parent model | Difference | 95% interval | Verdict |",
        rf"| {name} | +0.15 | \[{minus}0.49, +0.79\] | not distinguishable |",  # 0.15 ± 12.706 * 0.05
        "Test bits/dim on 10,000 images, at step 300: mean ± standard deviation over seeds. FLOP and time are those "
        "of one run's training. Differences from parent model none rest on 2 paired seeds.",
    ]
    name = r"\$\textbackslash{}x\_\textbar{}\textless{}b\textgreater{}\%\textbackslash{}n猫\$"
    assert name in (latex := (tmp_path / "t.tex").read_text())
    assert " & +0.15 & {[}$-$0.49, +0.79{]} & not distinguishable" in latex
    cli("report", costly, f"--table={tmp_path}/t.txt").assert_refused(".md or .tex")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs LaTeX")
def test_the_latex_table_fits_one_column(cli, tmp_path):
    how = {"extra": [{"step": 300, "images_per_second": 7}], "record": {"parameters": 53_400_000, "flops_per_image": 9}}
    for number, settings in enumerate([{}, {"precision": "bf16"}, {"init_from": "/a/long/path/to_some/model"}]):
        for seed in range(3):
            score = 3 + seed / 100 + number * (seed - 1.2) / 3000
            write_run(tmp_path / "runs", f"{number}-{seed}", [4, 3.5, score], seed=seed, **how, **settings)
    assert cli("report", tmp_path / "runs", f"--table={tmp_path}/t.tex").status == 0
    page = r"\documentclass{article}\usepackage{booktabs}\textwidth=3.3in\begin{document}\noindent\input{t}"
    done = subprocess.run(["pdflatex", page + r"\end{document}"], cwd=tmp_path, capture_output=True, input=b"")
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False), done.stdout.decode()


def test_figures_have_a_columns_width_and_legends_that_need_no_colour(costly, cli, tmp_path):
    assert cli("report", costly, f"--figures={tmp_path}/figures").status == 0
    names = "differences", "test_bpd", "test_bpd_end", "train_bpd"
    assert {x.name for x in (tmp_path / "figures").iterdir()} == {f"{x}.{y}" for x in names for y in ("pdf", "svg")}
    assert ElementTree.parse(tmp_path / "figures/test_bpd.svg").getroot().get("width") == "237.6pt"
    assert b"/Type3" not in (tmp_path / "figures/test_bpd.pdf").read_bytes()
    report = analysis.analyse(*runs.find([str(costly)], "test_bpd"), "test_bpd", {})
    [legend] = plots.of(report, pages.COLUMN)[1].figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["init_from=none", r"init_from=$\x_|<b>%\n猫$"]
    assert [(line.get_linestyle(), line.get_marker()) for line in legend.get_lines()] == [("-", "o"), ("--", "s")]


def test_scores_of_codes_are_called_bits_per_code(cli, tmp_path):
    for precision in ("fp32", "bf16"):
        write_arm(tmp_path / "runs", precision, [5.0, 5.1], n_codes=300)
    shown = cli("report", tmp_path / "runs", f"--table={tmp_path}/t.md").out
    for text in (shown, (tmp_path / "t.md").read_text().lower()):
        assert ("bits/code" in text, "bits/dim" in text) == (True, False)


def write_validated(root, name, scores, **settings):
    """Its test and validation scores are equal. It takes a second for each step, and 10 FLOP for each image."""
    lines = [{"step": 100 * i, "test_bpd": x, "validation_bpd": x} for i, x in enumerate(scores, 1)]
    lines[-1] |= {"test_bpd_fp32": scores[-1], "images_per_second": 8}
    write_run(root, name, [], extra=lines, record={"flops_per_image": 10}, batch_size=8, **settings)


def test_runs_with_patience_are_compared_at_their_best_weights_and_charged_for_the_steps_they_took(cli, tmp_path):
    write_validated(tmp_path, "a", [3.0, 3.1, 3.2], patience=2, num_steps=900)
    write_validated(tmp_path, "b", [3.5, 3.4, 3.3], patience=0, num_steps=300)
    report = cli("report", tmp_path, "--baseline=patience=0", "--json").json()
    assert report["comparisons"][0]["difference"] == pytest.approx(-0.3)
    assert [(x["flops"], x["training_seconds"]) for x in report["groups"]] == [(24_000, 300)] * 2


def test_the_last_weights_exact_score_does_not_pass_for_that_of_the_best(cli, tmp_path):
    write_validated(tmp_path, "a", [3.0, 3.1, 3.2], patience=0, seed=0)
    write_validated(tmp_path, "b", [3.5, 3.4, 3.3], patience=0, seed=1)
    assert [x["value"] for x in cli("report", tmp_path, "--metric=test_bpd_fp32", "--json").json()["runs"]] == [
        None,
        3.3,
    ]
