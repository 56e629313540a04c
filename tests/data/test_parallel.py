from threading import Event

import pytest

from satlab.data.parallel import STEPS_AHEAD, map_in_order, prefetched


def test_later_steps_are_read_meanwhile_and_arrive_in_order():
    later_is_read = Event()

    def load(step):
        if step == 7:
            assert later_is_read.wait(60)
        if step == 7 + STEPS_AHEAD - 1:
            later_is_read.set()
        return step

    assert list(prefetched(load, range(7, 30))) == list(range(7, 30))


def test_a_failed_read_costs_no_step_before_it_and_reading_stays_bounded():
    asked = []
    steps = prefetched(lambda step: asked.append(step) or 1 / (2 - step), range(10**9))
    assert [next(steps), next(steps)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(steps)
    assert max(asked) < 2 + STEPS_AHEAD


@pytest.mark.parametrize("workers", [1, 5])
def test_a_fault_in_the_items_comes_after_the_results_before_it(workers):
    results = map_in_order(str, (1 // (2 - number) for number in range(9)), workers)
    assert [next(results), next(results)] == ["0", "1"]
    with pytest.raises(ZeroDivisionError):
        next(results)
