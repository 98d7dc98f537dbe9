import sys

from scripts import EXAMPLES, assert_same_run, history, succeed, weight_bytes


def test_demo_reaches_95_percent_and_its_claims_are_true(tmp_path):
    runs = tmp_path / "runs"
    output = succeed(sys.executable, EXAMPLES / "demo.py", runs)
    assert output.count(": yes") == 4
    assert history(runs / "unbroken")[-1]["accuracy"] >= 0.95
    assert_same_run(runs / "unbroken", runs / "resumed")
    assert weight_bytes(runs / "unbroken") == weight_bytes(runs / "moved")
