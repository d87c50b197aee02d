"""Properties of a report's verdicts, over made-up runs."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from pixelcnn.config import Settings
from pixelcnn.lab.report.analysis import analyse
from pixelcnn.lab.runs import Curve, Run
from pixelcnn.lab.statistics import holm

RECORD = {"data": {"hash": "same", "test_hash": "same"}}


def run(scores, **settings):
    """`scores` are at steps 1, 2 and so on, of 3."""
    curves = {"test_bpd": Curve.of([*enumerate(scores, 1)]), "test_examples": Curve.of(), "train_bpd": Curve.of()}
    status = "finished" if len(scores) >= 3 else "unfinished"
    return Run(str(settings), None, Settings(num_steps=3, **settings), RECORD, curves, status, len(scores), 0, None)


def comparisons(runs):
    return analyse(runs, [], "test_bpd", {}).comparisons


def arms(*precisions, least=0):
    scores = st.lists(st.floats(3, 4), min_size=1, max_size=4)
    one = st.dictionaries(st.integers(0, 4), scores, min_size=least)
    each = st.fixed_dictionaries(dict.fromkeys(precisions, one))
    return each.map(lambda found: [run(x, precision=p, seed=seed) for p in found for seed, x in found[p].items()])


@hypothesis.given(arms("fp32", "bf16", least=1), arms("tf32", "mixed"), st.randoms())
def test_adding_removing_or_reordering_other_runs_changes_no_comparison(ours, others, chance):
    everything = ours + others
    chance.shuffle(everything)
    [alone] = comparisons(ours)
    [among] = [one for one in comparisons(everything) if one["label"] == "precision=bf16"]
    for key in alone.keys() - {"holm_p_value", "verdict", "explanation"}:
        assert among[key] == alone[key], key
    assert among["verdict"] in (alone["verdict"], "not distinguishable")  # Holm's correction can only withhold a claim
    if alone["p_value"] is not None and alone["p_value"] < 0.05 / 3:
        assert among["verdict"] == alone["verdict"]


@pytest.mark.slow
def test_one_sweep_in_twenty_with_no_true_gap_claims_any():
    claims = []
    for scores in np.random.default_rng(0).normal(3, 0.01, (3000, 5, 3)):
        runs = [run([4, 3.5, x], seed=j, learning_rate=1 + i) for (i, j), x in np.ndenumerate(scores)]
        claims.append(any(one["verdict"] != "not distinguishable" for one in comparisons(runs)))
    assert 0.02 < np.mean(claims) < 0.06


def test_holms_correction_matches_a_calculation_by_hand():
    assert holm([0.01, 0.04, None, 0.03, 0.005]) == pytest.approx([0.03, 0.06, None, 0.06, 0.02])
