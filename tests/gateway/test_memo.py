from gateway.memo import Memo


def test_a_memo_stays_bounded_and_comes_to_hold_what_is_hot():
    memo = Memo(str.upper, size=10)
    assert memo["x" * 300] == "X" * 300 and not memo
    assert all(memo[f"a{number}"] == f"A{number}" and len(memo) <= 10 for number in range(500))
    assert {memo["hot"] for _ in range(100)} == {"HOT"} and "hot" in memo
