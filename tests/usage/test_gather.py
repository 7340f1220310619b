import random

import pytest
import torch
from accelerate import Accelerator
from harness import Job
from torch.utils.data import DataLoader

from plainloop.gather import distributed_concat, distributed_concat_with_sizes, reduce_rows

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


def shares(case, ranks):
    """Every rank can work out what every other rank holds."""
    generator = random.Random(case)
    shape = [generator.randint(0, 3) for _ in range(generator.randint(0, 3))]
    torch.manual_seed(case)
    counts = [generator.choice([0, 0, 1, 2, 7]) for _ in range(ranks)]
    return [torch.randint(0, 100, (count, *shape)).to(DTYPES[case % len(DTYPES)]) for count in counts]


def concat_cases():
    accelerator = Accelerator(cpu=True)
    rank, ranks = accelerator.process_index, accelerator.num_processes
    results = {case: distributed_concat(accelerator, shares(case, ranks)[rank]) for case in range(100)}
    results["scalar"] = distributed_concat(accelerator, torch.tensor(rank + 0.5))
    results["shapeless"] = distributed_concat(accelerator, torch.ones(2, 3) if rank == 0 else torch.empty(0))
    results["strided"] = distributed_concat(accelerator, torch.arange(6).view(2, 3).T)
    sizes = [[2, 0, 1], [], [3]][rank]
    values = torch.arange(sum(sizes)) + 10 * rank
    results["ragged"] = distributed_concat_with_sizes(accelerator, values, torch.tensor(sizes))
    loader = accelerator.prepare(DataLoader(range(7), batch_size=2))
    results["in a loader"] = [distributed_concat(accelerator, torch.full((5 + rank,), rank)).tolist() for _ in loader]
    accelerator.end_training()
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_rank_gets_all_rows_in_rank_order(tmp_path, ranks):
    for results in Job(tmp_path, ranks, concat_cases).values:
        for case in range(100):
            torch.testing.assert_close(results[case], torch.cat(shares(case, ranks)), rtol=0, atol=0)
        assert results["scalar"].tolist() == [0.5, 1.5, 2.5][:ranks]
        assert results["shapeless"].tolist() == [[1, 1, 1]] * 2
        assert results["strided"].tolist() == [[0, 3], [1, 4], [2, 5]] * ranks
        values, sizes = results["ragged"]
        ragged = [part.tolist() for part in values.split(sizes.tolist())]
        assert ragged == [[0, 1], [], [2]] + [[20, 21, 22]] * (ranks == 3)
        expected = [rank for rank in range(ranks) for _ in range(5 + rank)]
        assert results["in a loader"] and all(batch == expected for batch in results["in a loader"])


def mismatches():
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError) as shapes:
        distributed_concat(accelerator, torch.ones(1, 2 + accelerator.process_index))
    with pytest.raises(ValueError) as sizes:
        distributed_concat_with_sizes(accelerator, torch.ones(2), torch.tensor([2 + accelerator.process_index]))
    accelerator.end_training()
    return str(shapes.value), str(sizes.value)


def test_a_mismatch_fails_on_all_ranks_and_does_not_hang(tmp_path):
    for shapes, sizes in Job(tmp_path, 2, mismatches).values:
        assert "differ in shape" in shapes and "add up to 5" in sizes


def words(count):
    generator = random.Random(count)
    return ["x" * generator.randint(0, 9) for _ in range(count)]


def reduce_cases():
    accelerator, results = Accelerator(cpu=True), {}
    for count in (0, 1, 2, 7, 8, 41):
        batches = []

        def reduce(rows, batches=batches):
            batches.append(rows)
            return torch.tensor([len(row) for row in rows])

        results[count] = list(reduce_rows(accelerator, iter(words(count)), reduce, budget=12, window=8)), batches
    for name, rows, reduce in (
        ("an error", words(20), lambda rows: [1 / (accelerator.process_index - 1) for _ in rows]),
        ("too few results", words(20), lambda rows: rows[1:]),
        ("other rows", words(20)[: 8 + 8 * accelerator.process_index], list),
    ):
        try:
            list(reduce_rows(accelerator, rows, reduce, window=8))
        except Exception as error:
            results[name] = str(error)
    accelerator.end_training()
    return results


@pytest.mark.parametrize("ranks", [1, 3])
def test_reduce_rows_gives_each_row_once_and_fails_on_all_ranks_together(tmp_path, ranks):
    values = Job(tmp_path, ranks, reduce_cases).values
    for count in (0, 1, 2, 7, 8, 41):
        assert all(results[count][0] == [(word, len(word)) for word in words(count)] for results in values)
        batches = [batch for results in values for batch in results[count][1]]
        assert sorted(row for batch in batches for row in batch) == sorted(words(count))
        assert all(len(batch) == 1 or len(batch) * max(map(len, batch)) <= 12 for batch in batches)
    for results in values:
        assert results[41][1] and "results for" in results["too few results"]
        assert ranks == 1 or ("division by zero" in results["an error"] and "different rows" in results["other rows"])
