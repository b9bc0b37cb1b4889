import pytest

from proposers.training.online.buffer import BufferedSample
from proposers.training.online.schedule import TrainingSchedule


class Course:
    def __init__(self):
        self.samples, self._schedule = [], TrainingSchedule()

    def run(self, new, gains):
        self.samples += [BufferedSample(len(self.samples) + i, None) for i in range(new)]
        stretches = []
        while stretch := self._schedule.next_epoch(self.samples) or self._schedule.next_segment(self.samples):
            for buffered in stretch:
                buffered.trained = True
            self._schedule.improving |= len(stretches) < gains
            stretches.append([buffered.number for buffered in stretch])
        return stretches


@pytest.mark.parametrize(("gains", "passes"), [(0, 1), (1, 2), (3, 3), (99, 8)])
def test_passes_go_on_while_they_gain(gains, passes):
    course = Course()
    first, second, *rest = course.run(128, gains)
    assert (len(first), sorted({*first, *second})) == (40, list(range(128)))
    assert [sorted(stretch) for stretch in rest] == [list(range(128))] * (passes - 1)
    assert course.run(0, 99) == []


def test_a_few_new_lessons_wait_for_more_and_are_then_mixed_with_older_ones():
    course = Course()
    course.run(100, 0)
    assert course.run(10, 0) == []
    (stretch,) = course.run(10, 0)
    assert len(stretch) == 25 and set(stretch) > set(range(100, 120))
